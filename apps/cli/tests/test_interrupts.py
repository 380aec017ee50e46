import subprocess
import sys

import pytest

PROGRAM = """
import io, signal, sys, time
from refab_cli.interrupts import interruptible

number = getattr(signal, sys.argv[1])
signal.signal(number, signal.SIG_DFL)

class Response(io.RawIOBase):
    def close(self):
        signal.raise_signal(number)

with interruptible():
    try:
        Response()
        while True:
            time.sleep(60)
    except KeyboardInterrupt:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGALRM)
        print("cleaned up")
        sys.exit()  # As a command does. Past the handler, the interrupt could come again.
"""


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_inside_a_finaliser_interrupts_and_later_ones_spare_the_clean_up(name):
    done = subprocess.run([sys.executable, "-c", PROGRAM, name], capture_output=True, text=True, timeout=50)

    assert (done.returncode, done.stdout) == (0, "cleaned up\n")
