"""Runs the `refab` command without the cost of starting Python."""

import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

from typer.testing import CliRunner

from refab_cli.main import main


def run_in_this_process(words, env, cwd=None):
    """Calls the command's entry point, which also reports errors, and returns what `subprocess.run` would."""
    status = 0
    with (
        chdir(cwd or os.curdir),
        patch.dict(os.environ, env, clear=True),
        patch.object(sys, "argv", ["refab", *words]),
        patch.object(os, "isatty", lambda descriptor: False),  # Under `pytest -s`, this process has a terminal.
        CliRunner().isolation() as (stdout, stderr, _),
    ):
        try:
            main()
        except SystemExit as exit:
            status = exit.code or 0
        sys.stderr.flush()
        return subprocess.CompletedProcess(words, status, stdout.getvalue().decode(), stderr.getvalue().decode())
