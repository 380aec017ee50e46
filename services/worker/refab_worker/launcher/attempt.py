"""Runs one job: starts it, measures it, holds it to its limits, and ends all of its processes."""

import os
import resource
import signal
import time

from refab_common.job_environment.defaults import JOB_TMPDIR
from refab_common.system.unix_users import NoUnixUser, UnixUser, acting_as, choose_user
from refab_worker.isolation.process_limit import ProcessLimit
from refab_worker.launcher import processes
from refab_worker.launcher.device_sockets import DeviceSockets
from refab_worker.launcher.exec_commands import ExecCommands, ExecRequest, JobContext, refuse
from refab_worker.launcher.gang_variables import torch_variables
from refab_worker.launcher.gauges import Gauge
from refab_worker.launcher.limits import NEVER, WATCH_SECONDS, Limits
from refab_worker.launcher.meter import GpuGrant, GpuMeter, GpuSample, Meter, next_multiple
from refab_worker.launcher.output import Output, Terminal, terminal_actions
from refab_worker.launcher.program import CannotStart, FileActions, Program, Variables
from refab_worker.launcher.temporary_folder import (
    make_temporary_folder,
    release_temporary_folder,
    remove_temporary_folder,
)
from refab_worker.launcher.user_files import UserFiles

STRAGGLER_SECONDS = 0.25
"""How long other processes may outlive the job's main one. They may be finishing its output, as `tee` does."""


class Attempt:
    """One running job in the launcher. It owns the job's processes, its output streams and its measurements.

    The launcher's loop calls `enforce` and `sample` by `deadline` at the latest, and `reap` when a child has ended.
    Times are on the monotonic clock.

    The *gauge* reads the job's memory, the *meter* keeps its usage figures, and `Limits` reacts to *overuse*: using
    more memory or CPU time than the job asked for. `grace` is the time between SIGTERM and SIGKILL.
    """

    def __init__(
        self, ticket: int, job: str, number: int, program: Program, spool: str, grace: float, gauge: Gauge
    ) -> None:
        self.ticket = ticket
        self._job, self._number = job, number
        self._program = program
        self._grace = self._default_grace = grace
        stdout, stderr = f"{spool}/{job}-{number}.stdout", f"{spool}/{job}-{number}.stderr"
        self.terminal = Terminal(stdout, **program.terminal) if program.terminal else None
        self.outputs = [self.terminal or Output(stdout), Output(stderr)]
        self._stderr_end = self.outputs[1].job_end
        self.outcome = "exited"
        self._status: int | None = None
        """The wait status of the main process, once it has ended."""
        self.began = time.monotonic()
        self.meter = Meter(gauge, self.began)
        self.limits = Limits(self.began, program.limit_settings)
        self.process_limit: ProcessLimit | None = None
        self.gpu_meter = GpuMeter(GpuGrant(*program.gpus)) if program.gpus else None
        self._is_stopped_for_gpu = False
        self._measure_at = self.meter.measure_at
        self._time_limit_at = self.began + (program.time_limit or NEVER)
        self._signal_at, self._signal = NEVER, signal.SIGTERM
        """When the job's processes get their next signal, and which one."""
        self._warned_at = -NEVER
        """When the job last got its warning signal."""
        self._script_folder: tuple[str, UnixUser | None] | None = None
        self._temporary_folder: tuple[str, str, UnixUser | None] | None = None
        self._exec_commands: ExecCommands | None = None
        self._spared: list[int] = []
        """The processes that outlive the job, and so get no signal but SIGKILL and SIGCONT. See `CallAttempt`."""

    def start(self, allocation_variables: Variables, null: int, sockets: DeviceSockets) -> int:
        """Returns the pid of the job's main process. `null` is a descriptor of /dev/null."""
        program = self._program
        stdin = None
        try:
            user = choose_user(program.unix_user, program.allow_root)
            sockets.lend_to(user)
            if user:
                for output in self.outputs:
                    output.lend_to(user)
            shared = program.job_variables(allocation_variables, user)
            if program.streams:
                with acting_as(user):
                    stdin = self._redirect(program.streams, allocation_variables.get("REFAB_NODE") or "")
            own = {b"REFAB_JOB_ID": self._job.encode(), b"REFAB_ATTEMPT": b"%d" % self._number}
            if index := self._job.partition(".")[2]:
                own[b"REFAB_ARRAY_INDEX"] = index.encode()
            if program.job_tokens:
                own[b"REFAB_JOB_TOKEN"] = program.job_tokens[self._job].encode()
            variables = shared | own | self._make_temporary_folder(user)
            if b"REFAB_GANG_RANK" in variables:
                variables |= torch_variables(variables, program.environment)
            files = self._file_actions(stdin or null)
            if b"REFAB_SCRIPT" in variables:  # A batch script makes the folder, but cannot remove it after a SIGKILL.
                self._script_folder = (f"/tmp/refab-script-{os.urandom(12).hex()}", user)
                variables[b"REFAB_SCRIPT_FOLDER"] = self._script_folder[0].encode()
                # `srun` passes its variables to tasks on other nodes, but those must keep their own values of these.
                variables[b"REFAB_NODE_VARIABLES"] = " ".join(allocation_variables).encode()
            self._started_with = (variables, user)
            self.pid = self._spawn(variables, files, user)
            return self.pid
        except NoUnixUser as error:
            raise CannotStart("no-unix-user", None, str(error)) from error
        finally:
            if stdin:
                os.close(stdin)

    def _spawn(self, variables: dict[bytes, bytes], files: FileActions, user: UnixUser | None) -> int:
        if not user:
            return self._program.spawn(variables, files)
        # The launcher itself changes user, because a fork would cost more than all the rest of a short job.
        with acting_as(user, to_spawn=True):
            return self._program.spawn(variables, files)

    def _make_temporary_folder(self, user: UnixUser | None) -> dict[bytes, bytes]:
        """Returns the variables that name it. On a full disk, the job gets the folder above it, as under Slurm."""
        if not (self._program.needs_temporary_folder and (prefix := self._program.temporary_prefix)):
            return {}
        if not (folder := make_temporary_folder(prefix, user)):
            return {b"TMPDIR": os.fsencode(os.path.dirname(prefix))}
        self._temporary_folder = (folder, prefix, user)
        return dict.fromkeys((b"TMPDIR", JOB_TMPDIR.encode()), os.fsencode(folder))

    def remove_folders(self) -> None:
        """Removes what was made for the job, once none of its processes remains."""
        if self._temporary_folder:
            release_temporary_folder(*self._temporary_folder)
        if self._script_folder:
            remove_temporary_folder(*self._script_folder)

    def _redirect(self, streams: dict[str, object], node: str) -> int | None:
        """Opens the files that the user has named for the job's streams. Returns the descriptor of stdin, if any."""
        if not os.path.isdir(self._program.folder):
            return None  # `spawn` reports the missing folder. Opening an output file here would create it.
        stdout, stderr = self.outputs
        try:
            umask = self._program.submitter_settings.umask
            files = UserFiles(streams, self._program.folder, self._job, self._number, node, umask)
            slurm_id = (self._program.variables or {}).get("SLURM_JOB_ID")
            stdout.user_file = files.output("stdout", slurm_id)
            if files.merges():
                self._stderr_end = stdout.job_end  # One pipe keeps the order of their lines.
            else:
                stderr.user_file = files.output("stderr", slurm_id)
            return files.stdin()
        except OSError as error:
            raise CannotStart("cannot-start", 126, f"cannot open {error.filename:.300} ({error.strerror})") from error

    def _file_actions(self, stdin: int) -> FileActions:
        if self.terminal:
            return terminal_actions(self.terminal.job_end)
        duplicate = os.POSIX_SPAWN_DUP2
        return [(duplicate, stdin, 0), (duplicate, self.outputs[0].job_end, 1), (duplicate, self._stderr_end, 2)]

    def exec(self, request: ExecRequest) -> None:
        """Starts a further command inside the job, or tells the worker why not."""
        commands = self._exec_commands = self._exec_commands or ExecCommands()
        if self._status is not None:
            refuse(request.address, "its command has ended")
        elif self.limits.suspended:
            refuse(request.address, f"it is suspended for using too much {self.limits.suspended}")
        elif commands.ended_for_memory:
            refuse(request.address, "it has just used more memory than it asked for; try again in a moment")
        else:
            try:
                commands.start(request, JobContext(self._program, *self._started_with), STRAGGLER_SECONDS)
            except OSError as error:
                refuse(request.address, f"no process can be started ({error.strerror})")

    def stop(self, outcome: str, grace: float | None = None, warning: float = 0) -> None:
        """Begins to end the job. The first call sets the outcome, and a later one can only hasten the signals.

        With a `warning`, the job gets its warning signal now, and SIGTERM after so many seconds or at its time limit.
        """
        grace = self._default_grace if grace is None else grace
        if self._status is None and self.outcome == "exited":
            self.outcome = outcome
            self._signal_at = min(time.monotonic() + warning, self._time_limit_at)
            if warning and not self._is_warned_of_limit:
                self._warn()
            self._time_limit_at = NEVER
            self._grace = grace
        elif not warning and self._status is None and self._signal == signal.SIGTERM:
            self._signal_at = 0
        self._grace = min(self._grace, grace)
        self.limits.lift()
        if self._signal == signal.SIGKILL:
            self._signal_at = min(self._signal_at, time.monotonic() + grace)

    def _kill(self, outcome: str) -> None:
        """Ends the job without a grace period."""
        self.stop(outcome)
        self._signal = signal.SIGKILL
        self._signal_at = 0

    def send_signal(self, name: str, target: str, step: int | None = None) -> None:
        """`target` is `main`, `children`, `all` or `tasks`. With `tasks`, `step` may choose one step."""
        number = signal.Signals[name]
        main = self.pid if self._status is None else None  # Once it is reaped, its pid may be another process's.
        if target == "tasks":
            processes.signal_tasks(number, step)
        elif target != "main":
            processes.signal_all(number, but=[*self._spared, main] if target == "children" else self._spared)
        elif main:
            processes.signal_one(main, number)

    def _warn(self) -> None:
        if self._program.warning_signal:
            name, _, target = self._program.warning_signal
            self._warned_at = time.monotonic()
            self.send_signal(name, target)

    @property
    def _warning_at(self) -> float:
        """When the job is due a warning of its time limit. If the limit is extended, it is warned again."""
        if not self._program.warning_signal:
            return NEVER
        seconds, limit = self._program.warning_signal[1], self._time_limit_at - self.began
        # At its very start, a job would be killed by the signal before it could install a handler.
        return self._time_limit_at - (seconds if seconds < limit else limit / 2)

    @property
    def _is_warned_of_limit(self) -> bool:
        return self._warned_at >= self._warning_at

    def change_time_limit(self, seconds: float | None) -> None:
        """The new limit counts from the job's start. It comes too late for a job that is already ending."""
        if self._status is None and self.outcome == "exited":
            self._time_limit_at = self.began + (seconds or NEVER)

    @property
    def deadline(self) -> float:
        warning_at = NEVER if self._is_warned_of_limit else self._warning_at
        limits_at = min(self.limits.wake_at, warning_at, self._time_limit_at)
        return min(self._measure_at, limits_at, self._signal_at, self._idle_at)

    @property
    def _idle_at(self) -> float:
        """When an interactive job is stopped because nothing has been typed or printed."""
        return self.terminal.idle_at if self.terminal and self._signal_at == NEVER else NEVER

    def enforce(self, now: float) -> None:
        """Applies the time limits, and sends the signals that are due."""
        if now >= self._time_limit_at:
            self.stop("time-limit")
        if now >= self._warning_at and not self._is_warned_of_limit:
            self._warn()
        if now >= self._idle_at:
            self.stop("idle")
        if now >= self.limits.wake_at:
            self.limits.wake()
        if now >= self._signal_at:
            # The job's own stop signal asks its main process for a checkpoint, so it is only used while that runs.
            is_first_signal = self._signal == signal.SIGTERM and self._status is None
            spared = () if self._signal == signal.SIGKILL else self._spared
            processes.signal_all((self._program.stop_signal if is_first_signal else None) or self._signal, but=spared)
            if self._signal == signal.SIGTERM:
                if self.terminal:
                    processes.signal_all(signal.SIGHUP)  # An interactive shell ignores SIGTERM.
                processes.signal_all(signal.SIGCONT)
            self._signal_at = now + (self._grace if self._signal == signal.SIGTERM else 0.05)
            self._signal = signal.SIGKILL

    def sample(self, now: float, pace: float) -> bool:
        """Measures the job if that is due, and applies its overuse policy. Returns whether to report its usage.

        `pace` is the least number of seconds between two reports.
        """
        if now < self._measure_at:
            return False
        is_due = self.meter.measure(now, pace)
        overused_before = len(self.limits.overused)
        if self._exec_commands and self._exec_commands.take_blame(self.limits.acts_on_memory(self.meter)):
            self.meter.certain_peak = 0  # The policy then judges only what the job uses from now on.
        if self.limits.apply(self.meter, now):
            self._kill("memory-limit")  # In a grace period it could fill the node's memory.
        self._measure_at = min(self.meter.measure_at, self.limits.measure_at(now))
        if self.process_limit:
            self._measure_at = min(self._measure_at, next_multiple(now, WATCH_SECONDS))
            if self.process_limit.is_exceeded():
                processes.freeze()  # Otherwise they could fork faster than they are killed.
                self._kill("process-limit")
        return is_due or len(self.limits.overused) > overused_before

    def add_gpu_samples(self, samples: list[GpuSample], idle_warning: float, idle_timeout: float) -> bool:
        """Applies the policies for GPU memory and idle GPUs. Returns whether there is a new warning to report."""
        if not (meter := self.gpu_meter):
            return False
        warnings_before = (meter.exceeds_share, meter.is_warned_of_idling)
        for sample in samples:
            meter.add(sample, bool(self.limits.suspended), min(idle_warning, idle_timeout))
        if self._status is None and self.outcome == "exited":
            if meter.exceeds_share and self.limits.apply_to_gpu_overuse():
                self._kill("memory-limit")  # The other jobs on the GPU need that memory now.
            elif meter.idle_seconds >= idle_timeout:
                self.stop("idle")
            self._is_stopped_for_gpu = self.outcome != "exited"
        return (meter.exceeds_share, meter.is_warned_of_idling) != warnings_before

    def usage(self) -> dict[str, object]:
        usage = self.meter.usage()
        if self.gpu_meter:
            usage |= self.gpu_meter.usage(time.monotonic() - self.began)
        if self.limits.overused:
            usage["overused"] = self.limits.overused
        return usage

    def resume(self) -> None:
        self.limits.resume()
        self._measure_at = 0

    def reap(self) -> bool:
        """Collects the children that have ended. Returns True once none of the job's processes remains."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                self.remove_folders()
                return True
            if not pid:
                return False
            self._note_reaped(pid, status, usage)

    def _note_reaped(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self.meter.reaped(usage)
        if self._exec_commands:
            self._exec_commands.note_reaped(pid)
            if pid == self.pid:
                self._exec_commands.kill_all("the job has ended")
        if pid == self.pid and self._status is None:
            self._status = status
            self._time_limit_at = NEVER
            if self._signal == signal.SIGTERM:  # It has not been sent yet, and a warning's time need not run out.
                self._signal_at = min(self._signal_at, time.monotonic() + STRAGGLER_SECONDS)

    def result(self) -> list[object]:
        """The rest of the journal's `exited` entry: outcome, exit code, detail, peak, output lengths and usage."""
        code = os.waitstatus_to_exitcode(self._status or 0)
        now = time.monotonic()
        self.meter.finish(now)
        self.limits.finish(self.meter, now)
        if self.outcome == "memory-limit" and code != -signal.SIGKILL:
            self.outcome = "exited"  # It ended by itself before the kill arrived.
        stdout, stderr = self.outputs
        detail = "its launcher was terminated" if self.outcome == "lost" else "signal" if code < 0 else None
        if self.process_limit and self.outcome in ("exited", "process-limit") and self.process_limit.is_exceeded():
            self.outcome = "process-limit"  # Even after an exit with 0, since some of its work may not have started.
            detail = self.process_limit.problem
        if self._is_stopped_for_gpu and self.outcome != "exited":
            detail = "gpu"
        for file in (stdout.user_file, stderr.user_file):
            if file and file.problem and self.outcome == "exited" and not code:
                self.outcome = "cannot-write"
                detail = file.problem
        exit_code = code if code >= 0 else 128 - code
        return [self.outcome, exit_code, detail, self.meter.peak, stdout.length, stderr.length, self.usage()]
