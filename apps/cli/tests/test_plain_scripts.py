"""Which files `refab submit` takes for scripts, and how it runs them."""

import pytest

from refab_cli.plain_scripts import as_script
from refab_common.errors import BadInput


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "mode", "command"),
    [
        ("a.sh", "#!/bin/bash\nX=1\n", 0o755, ["./a.sh"]),
        ("a.sh", "#! /bin/bash -e\r\ncat <<END\ncommand: x\nEND\n", 0o644, ["/bin/bash", "-e", "./a.sh"]),
        ("a.pl", "#!/usr/bin/env perl\n", 0o644, ["/usr/bin/env", "perl", "./a.pl"]),
        ("a.sh", "X=1\necho note: $X\n", 0o755, ["/bin/sh", "./a.sh"]),
        ("a.py", "x: int = 1\n", 0o644, ["python3", "./a.py"]),
        ("plain", "X=1\necho $X\n", 0o644, ["/bin/sh", "./plain"]),
        ("a.out", "\x7fELF\0", 0o755, ["./a.out"]),
    ],
)
def test_a_script_becomes_a_command_with_its_name(tmp_path, name, text, mode, command):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(mode)
    assert as_script([name, "one"], {}) == ([*command, "one"], {"name": name})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("job.yaml", "command echo hi\n"),
        ("job", "command echo hi\ncpus: 2\n"),
        ("job", "- echo\n"),
        ("job", '{"command": "true"\n'),
        ("job", "#!/usr/bin/env -S refab submit\ncommand: echo hi\n"),
        ("job", "executable = /bin/true\n"),
        ("job", "JOB a a.sub\n"),
        ("job.sh", "#!/bin/sh\n#SBATCH -n 1\n"),
        ("job.sh", "#!/bin/sh\r#SBATCH -n 1\rtrue\r"),
        ("notes.txt", "rm those files\n"),
        ("empty.sh", "\n"),
    ],
)
def test_other_files_are_left_to_the_readers_of_job_files(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    (tmp_path / name).chmod(0o755)
    assert as_script([name], {}) is None


def test_a_script_that_a_shell_would_take_for_one_comment_is_refused(tmp_path):
    (tmp_path / "a.sh").write_bytes(b"# Fits the model.\rpython fit.py\r")
    with pytest.raises(BadInput, match="its lines end in carriage returns"):
        as_script(["a.sh"], {})


def test_a_file_does_not_hide_a_program_on_the_path(tmp_path):
    (tmp_path / "echo").write_text("exit 1\n")
    assert as_script(["echo", "hi"], {}) is None
