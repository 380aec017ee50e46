"""`salloc` allocates a job, and runs a command or a shell on this machine in which `srun` starts tasks in that job."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Self

from refab.environment import make_environment, working_folder
from refab_common.errors import BadInput, RefabError, Refused
from refab_jobfiles.context import Problems, ReadContext
from refab_jobfiles.sbatch.options import option_table, read_options
from refab_jobfiles.sbatch.script import describe_batch_job
from refab_jobfiles.sbatch.values import parse_count
from refab_slurm.commands.sbatch import COMMAND_LINE, submit_batch_job
from refab_slurm.options import OptionParser
from refab_slurm.steps.channel import Channel, connect
from refab_slurm.steps.daemon import attempt_key
from refab_slurm.steps.holder import ANNOUNCEMENT
from refab_slurm.steps.nodes import own_environment

HELP = """
Usage: salloc [OPTIONS] [COMMAND [ARGUMENTS...]]
Allocates a job, and runs the command or your shell on this machine. In there, srun starts tasks on the job's nodes.
The job ends with the command. salloc takes the options of sbatch that are about resources, such as these:
  -N, --nodes=N           -n, --ntasks=N           -c, --cpus-per-task=N    -G, --gpus=N
      --mem=SIZE          -t, --time=MINUTES       -p, --partition=NAME     -J, --job-name=NAME
  -I, --immediate[=SECONDS]    give up if the job has not started in this time
  -K, --kill-command           send the command SIGTERM if the job ends first
"""
PARSER = OptionParser(f"{option_table()} h|help I|immediate=? K|kill-command=? bell no-bell", HELP)
BAD_USAGE_STATUS = 255
HOLDING_SCRIPT = "#!/bin/sh\nexec slurmstepd --hold\n"
ONLY_OF_SBATCH = {"array", "wrap", "input", "output", "error", "open-mode", "export", "wait", "parsable", "test-only"}
NOT_OF_THE_JOB = ("immediate", "kill-command", "bell", "no-bell", "quiet", "verbose")
QUIET_WAIT_SECONDS = 1.0
LONGEST_POLL_SECONDS = 10.0


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments, stop_at_first_word=True)
    if refused := ONLY_OF_SBATCH & line.options.keys():
        raise BadInput(f"--{min(refused)} is an option of sbatch, and not of salloc")
    command = line.words or [os.environ.get("SHELL") or "/bin/sh"]
    with InteractiveJob("salloc", {"job-name": "interactive"} | line.options) as job:
        job.say(f"Granted job allocation {job.id}")
        job.status = _run_command(job, command, line.options)
        job.say(f"Relinquishing job allocation {job.id}")
    return job.status


def _run_command(job: "InteractiveJob", command: list[str], options: Mapping[str, str]) -> int:
    programs = os.path.dirname(os.path.abspath(sys.argv[0]))
    environment = job.environment | {"PATH": f"{programs}:{job.environment.get('PATH', os.defpath)}"}
    # A Ctrl-C reaches the command by itself. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        process = subprocess.Popen(command, env=environment, cwd=options.get("chdir"))
    except OSError as error:
        raise RefabError(f'Unable to exec command "{command[0]}": {error.strerror}') from None
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: process.send_signal(received))

    def report_early_end() -> None:
        job.wait_for_end()
        if process.returncode is None:
            job.say(f"Job allocation {job.id} has been revoked.")
            if "kill-command" in options:
                process.terminate()

    threading.Thread(target=report_early_end, daemon=True).start()
    code = process.wait()
    return code if code >= 0 else 128 - code


class InteractiveJob:
    """A job that lasts as long as a `with` block of this process, and then ends with `status`.

    Its script only holds the nodes. It keeps a connection to this process, so the job also ends if this one is killed.
    """

    def __init__(self, program: str, options: Mapping[str, str]) -> None:
        self._program = program
        self._options = options
        self._secret = os.urandom(32).hex()
        self.status = 1

    def say(self, message: str) -> None:
        if "quiet" not in self._options:
            print(f"{self._program}: {message}", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        immediate = parse_count(self._options["immediate"] or "1") if "immediate" in self._options else None
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, _interrupt)
        self._submit()
        try:
            self._holder = self._connect(immediate)
            if (message := self._holder.receive())["type"] != "variables":
                raise RefabError(f"Job allocation {self.id} has been revoked.")
        except BaseException:
            self._cancel()
            raise
        # An outer job's variables would describe other nodes.
        own = {name: value for name, value in own_environment().items() if not _describes_outer_job(name)}
        self.environment: dict[str, str] = own | message["variables"]
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._holder.send("release", status=self.status)
        # If the job has lost a node, it is now held, and nobody would ever use it again.
        with suppress(RefabError):
            self._gateway.post("/jobs/wait", {"jobs": [self.id], "patience": 30}, 30)
            if self._gateway.get(f"/jobs/{self.id}")["state"] == "held":
                self._cancel()

    def wait_for_end(self) -> None:
        self._holder.receive()

    def _cancel(self) -> None:
        with suppress(Refused):
            self._gateway.change(f"/jobs/{self.id}/cancel", {})

    def _submit(self) -> None:
        path, problems = Path(self._program), Problems()
        options = read_options(path, "", problems)
        of_the_job = {name: text for name, text in self._options.items() if name not in NOT_OF_THE_JOB}
        options.override(of_the_job, COMMAND_LINE)
        folder = Path(working_folder())
        context = ReadContext(folder, folder, make_environment(None, "all"))
        job = describe_batch_job(path, HOLDING_SCRIPT, options, context, problems)
        job.fields.update(stdout=None, stderr=None, rerun=False)
        job.fields["tasks"]["uses_srun"] = True
        job.env.update(REFAB_STEP_SECRET=self._secret, REFAB_STEP_CLIENT=socket.gethostname())
        self._gateway, submitted = submit_batch_job(path, job)
        self.id: str = submitted["id"]
        for warning in (*problems.warnings, *submitted["warnings"]):
            self.say(f"warning: {warning}")

    def _connect(self, immediate: int | None) -> Channel:
        """Waits until the job has started and has printed where it listens."""
        began = time.monotonic()
        has_told_of_wait = False
        while True:
            job = self._gateway.get(f"/jobs/{self.id}", max_attempts=1)
            waited = time.monotonic() - began
            if job["state"] == "running":
                if channel := self._try_to_connect(job["attempts"][-1]["number"]):
                    break
                time.sleep(0.02)
                continue
            if job["state"] not in ("pending", "held"):
                errors = self._gateway.read(f"/jobs/{self.id}/logs", stream="stderr").decode(errors="replace")
                raise RefabError(f"job {self.id} has ended early: {job['reason']['message']}\n{errors}".strip())
            if immediate is not None and waited >= immediate:
                raise Refused(f"Unable to allocate resources: {job['reason']['message']}")
            if waited >= QUIET_WAIT_SECONDS and not has_told_of_wait:
                self.say(f"job {self.id} queued and waiting for resources ({job['reason']['message']})")
                has_told_of_wait = True
            # The job may start just before this request, which then waits in vain. So the first waits are short.
            patience = min(0.05 + waited / 4, LONGEST_POLL_SECONDS)
            if job["state"] == "held":  # A wait for a held job returns at once.
                time.sleep(patience)
            self._gateway.post("/jobs/wait", {"jobs": [self.id], "patience": patience, "until_change": True}, patience)
        if has_told_of_wait:
            self.say(f"job {self.id} has been allocated resources")
        return channel

    def _try_to_connect(self, attempt: int) -> Channel | None:
        output = self._gateway.read(f"/jobs/{self.id}/logs", attempt=attempt).decode(errors="replace")
        place, is_whole, _ = output.partition(ANNOUNCEMENT)[2].partition("\n")
        if not is_whole:
            return None
        address, port = place.split()
        try:
            return connect(address, int(port), attempt_key(self._secret, self.id, str(attempt)))
        except OSError as error:
            advice = "run this on a machine that can reach the nodes, or use sbatch or `refab run -- COMMAND`"
            raise RefabError(f"cannot reach job {self.id} on {address} ({error}); {advice}") from None


def _interrupt(number: int, frame: object) -> None:
    raise RefabError(f"{signal.strsignal(number)}, so the job is given up")


def _describes_outer_job(name: str) -> bool:
    return name.startswith("REFAB_STEP_") or ("SLURM_JOB_ID" in os.environ and name.startswith(("SLURM_", "SLURMD_")))
