import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
eval "$(refab --show-completion)"
complete_words() {
    COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
    _refab_completion refab
    echo "${COMPREPLY[@]}"
}
complete_words refab dash
complete_words refab submit --ret
"""


def test_bash_completes_commands_and_options_without_a_cluster():
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(["bash", "-c", SCRIPT], env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["dashboard", "--retries"], done.stderr
