"""Reports a step to the gateway, so that `sacct` and `squeue` can list it."""

import json
import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from refab_common.errors import RefabError, Refused
from refab_common.escaped_bytes import escape_bytes
from refab_common.system.atomic_files import write_atomically
from refab_slurm.steps.daemon import run_in_fork

START_DELAY_SECONDS = 0.25
"""A step that is shorter than this is reported only once, at its end."""
REPORT_SECONDS = 15
"""For how long `srun` tries to deliver a report. That is enough for a restart of the gateway or the monitor."""
OUTAGE_REPORT_SECONDS = 2
"""The same while earlier reports are undelivered, so that an outage does not hold up every step for long."""


class StepRecorder:
    """The sender of the two reports of one step, at its start and its end. A step never fails because of them.

    Each is sent by a fork, so that a running `srun` does not keep the HTTP client in the job's memory. If the report of
    the end cannot be delivered, it is kept in the job's folder on this node, and the next `srun` there sends it too.
    """

    def __init__(self, job: str, environment: Mapping[str, str], description: dict[str, Any]) -> None:
        self._job = job
        # With `salloc`, and with `srun` outside a job, this process is the user's and not the job's.
        self._is_in_job = "REFAB_STEP_ATTEMPT" not in environment
        attempt = environment.get("REFAB_STEP_ATTEMPT") or environment.get("REFAB_ATTEMPT", "1")
        self._step = description | {"attempt": int(attempt), "state": "running", "started_at": time.time()}
        self._step["name"] = escape_bytes(description["name"][:256])
        folder = environment.get("REFAB_SCRIPT_FOLDER") if self._is_in_job else None
        self._backlog = Path(folder, "undelivered-steps") if folder else None
        self._start_sender: int | None = None

    def report_start(self) -> None:
        self._start_sender = run_in_fork(lambda: self._send([], REPORT_SECONDS))

    def report_end(self, **results: object) -> bool:
        """Returns False if the user should be told that the report is undelivered, which is once for each outage."""
        self._step |= results | {"ended_at": time.time()}
        if self._start_sender:
            os.kill(self._start_sender, signal.SIGKILL)
            os.waitpid(self._start_sender, 0)
        earlier = list(self._backlog.glob("*.json")) if self._backlog else []
        sender = run_in_fork(lambda: self._send(earlier, OUTAGE_REPORT_SECONDS if earlier else REPORT_SECONDS))
        if os.waitpid(sender, 0)[1] == 0:
            return True
        if self._backlog:
            with suppress(OSError):
                self._backlog.mkdir(0o700, exist_ok=True)
                write_atomically(self._backlog / f"{self._step['number']}.json", json.dumps(self._step).encode())
        return bool(earlier)

    def _send(self, earlier: list[Path], seconds: int) -> None:
        """Runs in a fork, whose exit status says whether everything was delivered."""
        signal.set_wakeup_fd(-1)
        os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # They would keep the step's CPUs and its output open.
        for _ in range(3):
            os.open(os.devnull, os.O_RDWR)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        from refab_slurm.gateway import Gateway, JobGateway

        try:
            gateway = JobGateway() if self._is_in_job else Gateway()
            gateway.post(f"/jobs/{self._job}/steps", self._step)
            for path in earlier:
                signal.alarm(seconds)
                with suppress(FileNotFoundError):  # Another `srun` has just sent it.
                    with suppress(Refused):
                        gateway.post(f"/jobs/{self._job}/steps", json.loads(path.read_bytes()))
                    path.unlink()
        except RefabError:
            os._exit(1)
