"""Helpers for the tests that submit calls with `refab.Executor`."""

import subprocess
import sys
import textwrap

from refab import CallFailed


def failure_of(future):
    error = future.exception(60)
    assert isinstance(error, CallFailed), repr(error)
    assert error.job_id == future.job_id
    assert f"job {future.job_id} " in str(error)
    return error


def in_turn(executor, *functions):
    """Returns the futures of an array whose jobs call these functions."""
    return executor.map(lambda function: function(), functions).futures


def program(local, folder, source):
    (folder / "main.py").write_text(textwrap.dedent(source))
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, "main.py"], cwd=folder, env=local.env, stdout=pipe, stderr=pipe, text=True)
