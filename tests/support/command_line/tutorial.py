"""Follows one part of the tutorial or of a guide as a reader would, and compares the output with what the page shows.

A code block after the words "as `NAME`:" is saved as that file. In a `console` block, a line that starts with `$` is a
command, which must succeed unless it ends in "# exits with N". In its output, three dots match anything.
"""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs/tutorial.md"
BLOCK = re.compile(r"(?:\bas\s`(?P<file>\S+)`:\n\n)?```(?P<language>\w+)\n(?P<text>.*?)```", re.DOTALL)
END_OF_COMMAND = "== exit status "

# What differs from run to run, or from machine to machine.
UNSTABLE = {
    "PORT": r"(?<=127\.0\.0\.1:)\d+",
    # Without root there is no cgroup to measure a job's memory, and Refab knows only a lower bound for its peak.
    "DURATION AND PEAK": r"[\d.]+m?s +((at least )?[\d.]+ [KMG]?i?B|-)(?= )",
    "DURATION": r"\b[\d.]+ ?m?s\b",
    "TIME": r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ",
    "NODE": r"(?<= on )\S+$",
}


def follow_tutorial(heading, folder, page=PAGE, replacements=None):
    """`replacements` maps texts of the page to others, so that a test can wait for seconds in place of hours."""
    text = page.read_text()
    for old, new in (replacements or {}).items():
        assert old in text, f"{page.name} no longer has {old!r}"
        text = text.replace(old, new)
    script, commands = _read_part(text, heading)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "REFAB_HOME": str(folder / "home"),
        "PYTHONUNBUFFERED": "1",  # Output and errors then arrive in the order in which a terminal shows them.
        "LC_ALL": "C.UTF-8",
    }
    options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    try:
        transcript = subprocess.run(["bash", "-c", script], stderr=subprocess.STDOUT, **options).stdout
    finally:
        subprocess.run(["refab", "down"], **options)

    results = re.findall(rf"(.*?){END_OF_COMMAND}(\d+)\n", transcript, re.DOTALL)
    assert len(results) == len(commands) > 0, transcript
    for (command, shown), (printed, status) in zip(commands, results, strict=True):
        expected_status = command.partition("# exits with ")[2] or "0"
        assert status == expected_status, f"`{command}` exited with {status}:\n{printed}"
        assert _matches(shown, printed), f"The tutorial shows for `{command}`:\n{shown}\nBut it printed:\n{printed}"


def _read_part(text, heading):
    """Returns a shell script for the whole part, and each command with the output that the page shows for it."""
    part = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    script, commands = [], []
    for block in BLOCK.finditer(part):
        if block["file"]:
            script.append(f"cat > {block['file']} <<'END_OF_FILE'\n{block['text']}END_OF_FILE")
            continue
        assert block["language"] == "console", f"this block is neither a file nor commands:\n{block['text']}"
        for entry in re.split(r"^\$ ", block["text"], flags=re.MULTILINE)[1:]:
            command, _, shown = entry.partition("\n")
            script += [command, f'echo "{END_OF_COMMAND}$?"']
            commands.append((command, shown))
    return "\n".join(script), commands


def _matches(shown, printed):
    for name, pattern in UNSTABLE.items():
        shown = re.sub(pattern, name, shown, flags=re.MULTILINE)
        printed = re.sub(pattern, name, printed, flags=re.MULTILINE)
    shown = re.sub(r"\s*\.\.\.\s*", "...", shown)  # Dots on a line of their own may also stand for no lines.
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
