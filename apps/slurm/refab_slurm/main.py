"""The entry point of every program. It runs the command's module, and turns errors into Slurm's messages."""

import gc
import io
import os
import signal
import sys
from importlib import import_module

from refab_common.errors import RefabError
from refab_common.escaped_bytes import protect_private_characters
from refab_slurm.options import BadUsage, Finished


def run_command(name: str, arguments: list[str]) -> int:
    """Returns the exit status. As in Slurm, it is 1 for any error, unless the module has a `BAD_USAGE_STATUS`."""
    command = import_module(f"refab_slurm.commands.{name}")
    try:
        return int(command.run(arguments))
    except Finished as finished:
        print(finished)
        return 0
    except BadUsage as error:
        print(f'{name}: {error}\nTry "{name} --help" for more information', file=sys.stderr)
        return int(getattr(command, "BAD_USAGE_STATUS", 1))
    except RefabError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        return 1


def main(name: str) -> None:
    # Imports make many objects and no garbage. Searching them, also at the exit, would only slow a short command.
    gc.set_threshold(50_000)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        status = run_command(name, [protect_private_characters(word) for word in sys.argv[1:]])
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits.
        if not isinstance(error, BrokenPipeError):
            print(f"{name}: error: {error}", file=sys.stderr)
        status = 1
    gc.freeze()
    sys.exit(status)
