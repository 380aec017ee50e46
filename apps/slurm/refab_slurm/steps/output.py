"""Writes the output of a step's tasks to `srun`'s own streams, or to the files that its options name."""

import os
import select

from refab_slurm.steps.launch import StepPlan
from refab_slurm.steps.srun_options import SrunOptions

LONGEST_HELD_LINE = 1 << 16
HOLD_SECONDS = 0.5
"""An unfinished line, such as a prompt, is written after this long unless lines are labelled."""


class StepOutput:
    """The destinations of all the tasks' streams. It writes whole lines, so that those of two tasks do not mix."""

    def __init__(self, options: SrunOptions, plan: StepPlan) -> None:
        self._label_width = len(str(plan.task_count - 1)) if "label" in options else 0
        is_direct = plan.task_count == 1 or "unbuffered" in options or "pty" in options
        self._holds_lines = bool(self._label_width) or not is_direct
        self._unfinished: dict[tuple[int, str], bytes] = {}
        self._descriptors: dict[tuple[int, str], int] = {}
        files: dict[str, int] = {}
        appends = options.given.get("open-mode", "").lower().startswith("a")
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (0 if appends else os.O_TRUNC)
        output = options.given.get("output", "all")
        # As in Slurm, errors go where the output goes unless they have an option of their own.
        for stream, mode, own in (("stdout", output, 1), ("stderr", options.given.get("error", output), 2)):
            for rank in range(plan.task_count):
                if mode.lower() == "all" or mode == str(rank):
                    self._descriptors[rank, stream] = own
                elif mode.lower() != "none" and not mode.isdecimal():
                    if (path := plan.file_name(mode, rank)) not in files:
                        files[path] = os.open(path, flags, 0o666)
                    self._descriptors[rank, stream] = files[path]

    @property
    def has_lines_to_release(self) -> bool:
        return not self._label_width and bool(self._unfinished)

    def write(self, rank: int, stream: str, data: bytes) -> None:
        data = self._unfinished.pop((rank, stream), b"") + data
        end = data.rfind(b"\n") + 1
        if self._holds_lines and 0 < len(data) - end < LONGEST_HELD_LINE:
            self._unfinished[rank, stream] = data[end:]
            data = data[:end]
        self._write(rank, stream, data)

    def release(self) -> None:
        """Writes the unfinished lines."""
        while self._unfinished:
            rank, stream = next(iter(self._unfinished))
            self._write(rank, stream, self._unfinished.pop((rank, stream)))

    def _write(self, rank: int, stream: str, data: bytes) -> None:
        if not data or (descriptor := self._descriptors.get((rank, stream))) is None:
            return
        if self._label_width:
            label = b"%*d: " % (self._label_width, rank)
            data = b"".join(label + line + b"\n" for line in data.removesuffix(b"\n").split(b"\n"))
        while data:
            try:
                data = data[os.write(descriptor, data) :]
            except BlockingIOError:  # `mpirun` makes the streams that it shares with `srun` non-blocking.
                select.select([], [descriptor], [])
