"""Describes the signals that users send to their jobs, and the one with which a job asks to be warned of its end."""

import signal
from typing import Annotated, Literal, NamedTuple, Self, cast, get_args

from pydantic import BeforeValidator

from refab_common.errors import BadInput
from refab_common.units import parse_duration

SignalTarget = Literal["main", "children", "all", "tasks"]
"""Which processes get a signal: the one that the job's command started, all the others, or all of them.

`tasks` means those that `srun` has started, which is where Slurm sends a signal by default.
"""

DEFAULT_WARNING_SECONDS = 60.0

_NAMES = {key: one.name for one in signal.Signals for key in (one.name, one.name[3:], str(one.value))}


def signal_name(given: object) -> str:
    """Returns `SIGUSR1` for `usr1`, `SIGUSR1` or 10. Messages carry the name, since numbers differ between CPUs."""
    if (name := _NAMES.get(str(given).strip().upper())) is None:
        raise BadInput(f"{given!r} is not a signal; write it like USR1, and see `kill -l` for the names")
    return name


SignalName = Annotated[str, BeforeValidator(signal_name)]


class WarningSignal(NamedTuple):
    """The parts of the job option `signal`."""

    name: str
    seconds: float
    """How long before its end the job gets the signal."""
    to: SignalTarget

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `USR1`, `USR1@90s` or `all:USR1@90s`."""
        what, has_time, time = text.partition("@")
        target, _, name = what.strip().lower().rpartition(":")
        if target not in ("", *get_args(SignalTarget)):
            raise BadInput(f"{text!r} does not say which processes get the signal; begin it with children: or all:")
        seconds = parse_duration(time) if has_time else DEFAULT_WARNING_SECONDS
        warning = cls(signal_name(name.upper()), seconds, cast(SignalTarget, target or "main"))
        if warning.name in ("SIGKILL", "SIGSTOP"):
            raise BadInput(f"a job cannot catch {warning.name}, so it is no warning; write it like USR1@60s")
        if not 0.001 <= seconds <= 10**9:
            raise BadInput(f"{text!r} gives the job no time, or more than any limit; write it like USR1@60s")
        return warning

    def __str__(self) -> str:
        target = "" if self.to == "main" else f"{self.to}:"
        return f"{target}{self.name.removeprefix('SIG')}@{round(self.seconds, 3):.15g}s"


def normalized_warning(given: object) -> str:
    return str(WarningSignal.parse(str(given)))
