import os
import select
import signal
import subprocess
import sys

import pytest


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_write_that_is_suspended_and_resumed_loses_nothing(stream):
    code = f"import sys, refab_cli.main as m; m.app = lambda **_: sys.{stream}.buffer.write(bytes(10**7)); m.main()"
    with subprocess.Popen([sys.executable, "-u", "-c", code], **{stream: subprocess.PIPE}) as command:
        select.select([pipe := getattr(command, stream)], [], [])
        command.send_signal(signal.SIGSTOP)
        os.waitpid(command.pid, os.WUNTRACED)
        command.send_signal(signal.SIGCONT)
        assert len(pipe.read()) == 10**7
