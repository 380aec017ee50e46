"""Runs one job that calls a Python function."""

import os
import resource
import select
import shutil
import signal
from contextlib import ExitStack

from refab_common.job_environment.defaults import JOB_TMPDIR
from refab_common.system.process_tree import children_of_this_thread, descendants
from refab_common.system.unix_users import UnixUser, acting_as
from refab_worker.launcher.attempt import Attempt
from refab_worker.launcher.program import CannotStart, FileActions, Program
from refab_worker.launcher.python_calls.interpreter import Interpreter

OWN_VARIABLES = [
    name.encode()
    for name in ("REFAB_JOB_ID", "REFAB_ATTEMPT", "REFAB_ARRAY_INDEX", "REFAB_JOB_TOKEN", "TMPDIR", JOB_TMPDIR)
]
"""The variables that can differ between two calls in one interpreter."""

STATUS_BITS = 0xFF7F
"""The bits of a wait status that hold the exit code and the signal."""


class CallAttempt(Attempt):
    """An attempt whose main process is a fork of the warm interpreter.

    Until the interpreter has forked, it is itself the main process. So the time limit, the output and the exit status
    cover its start and its imports too. After the fork it is spared from every signal but SIGKILL, and reports the
    fork's exit. If it dies before that, the fork becomes the launcher's child and runs on.
    """

    def use(self, interpreter: Interpreter, poll: select.poll) -> None:
        """Gives it an interpreter, which may not have started yet, and the poll object of the launcher's loop."""
        self._interpreter = interpreter
        self._poll = poll
        self._answers_descriptor: int | None = None
        """The descriptor on which the interpreter answers, while an answer is due."""
        self._is_interpreter_warm = bool(interpreter.pid)
        self._earlier_seconds = self._reported_seconds = 0.0
        self.has_result = False
        self.small_result: bytes | None = None
        """The result, if it is small enough for the journal. A larger one is in the file that has the ticket's name."""
        if interpreter.pid:
            memory, self._earlier_seconds = interpreter.usage()
            self.meter.inherit(memory, self._earlier_seconds)

    def _spawn(self, variables: dict[bytes, bytes], files: FileActions, user: UnixUser | None) -> int:
        assert self._program.call
        call, interpreter = self._program.call, self._interpreter
        if call["problem"]:
            raise CannotStart("missing-input", None, call["problem"])
        with ExitStack() as stack:
            self._result_path = f"{call['results']}/{self.ticket}"
            descriptors = [int(source) for _, source, _ in files]
            try:
                descriptors.append(interpreter.result_file.open(self._result_path))
                for path in call["files"].values() if call["files"] != interpreter.files else ():
                    descriptors.append(os.open(path, os.O_RDONLY))
                    stack.callback(os.close, descriptors[-1])
            except OSError as error:
                name = error.filename or self._result_path
                raise CannotStart("cannot-start", 126, f"cannot open {name:.300} ({error.strerror})") from error
            if not interpreter.pid and self._temporary_folder and self._program.temporary_prefix:
                interpreter.make_temporary_folder(self._program.temporary_prefix, user)
            with acting_as(user, to_spawn=not interpreter.pid):
                folder = self._choose_folder(variables)
                if not interpreter.pid:
                    interpreter.start(self._with_python_of_node(folder, variables), variables, files)
            own = {name: variables.get(name) for name in OWN_VARIABLES} | {b"PWD": os.fsencode(folder)}
            interpreter.request_call(int(self._job.partition(".")[2] or 0), folder, own, call["files"], descriptors)
        if folder != self._program.folder:  # `refab exec` starts its commands there too.
            self._program = Program(**vars(self._program) | {"folder": folder})
        assert interpreter.socket
        self._answers_descriptor = interpreter.socket.fileno()
        self._poll.register(self._answers_descriptor, select.POLLIN)
        return interpreter.pid

    def _choose_folder(self, variables: dict[bytes, bytes]) -> str:
        """A call needs no shared folder, unless the user has named files in it for the call's streams."""
        if os.access(f"{self._program.folder}/.", os.X_OK, effective_ids=True):
            return self._program.folder
        if self._program.streams:
            raise CannotStart("missing-folder", None, f"cannot enter {self._program.folder} to open its streams")
        return os.fsdecode(variables.get(b"TMPDIR", b"/tmp"))

    def _with_python_of_node(self, folder: str, variables: dict[bytes, bytes]) -> Program:
        assert self._program.call
        first, *rest = self._program.command
        choices = [first, *self._program.call["other_pythons"]]
        python = next((one for one in choices if shutil.which(one, path=os.fsdecode(variables[b"PATH"]))), None)
        if python is None:
            advice = "name a Python that the node has with the executor's option python"
            raise CannotStart("cannot-start", 127, f"cannot find {' or '.join(choices):.300} ({advice})")
        return Program(**vars(self._program) | {"command": [python, *rest], "folder": folder})

    def _read_answers(self) -> None:
        while self._answers_descriptor is not None and (answer := self._interpreter.next_answer()) is not None:
            if answer and answer[0] == "forked":
                self.pid = int(answer[1])
                self._spared = [self._interpreter.pid]
                continue
            self._stop_listening()
            if answer and self._spared:
                _, status, seconds, peak, faults = answer
                self._reported_seconds = seconds
                self._interpreter.add_cpu_seconds(seconds)
                super()._note_reaped(self.pid, int(status) & STATUS_BITS, _usage(0, int(peak), int(faults)))

    def _stop_listening(self) -> None:
        if self._answers_descriptor is not None:
            self._poll.unregister(self._answers_descriptor)
            self._answers_descriptor = None

    def _note_reaped(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self._read_answers()  # They say whether this child is the call's main process.
        if pid == self._interpreter.pid:
            self._interpreter.pid = 0
            self._spared = []
            self._stop_listening()
            if self._is_interpreter_warm:  # Its peak and its faults include those of earlier calls.
                usage = _usage(usage.ru_utime + usage.ru_stime, 0, 0)
        super()._note_reaped(pid, status, usage)

    def reap(self) -> bool:
        self._read_answers()
        if super().reap():
            if self._status is None:  # The interpreter has reaped the fork, and was killed before it could say so.
                self._status = signal.SIGKILL
            return True
        # Whatever the fork has left behind is the launcher's child by now, since the launcher is a subreaper.
        if self._status is None or not self._spared or children_of_this_thread() != self._spared:
            return False
        if self.limits.has_paused:  # The interpreter may have been stopped just after it had reported the fork's exit.
            self.limits.wake()
        self.meter.reaped(_usage(self._earlier_seconds + self._reported_seconds, 0, 0))
        self.remove_folders()
        return True

    def send_signal(self, name: str, target: str, step: int | None = None) -> None:
        if self.pid in descendants():  # That pid is the interpreter's word, and the launcher may be root.
            super().send_signal(name, target, step)

    def result(self) -> list[object]:
        outcome, exit_code, detail, *rest = super().result()
        # The result of a call that was killed may be incomplete.
        if outcome == "exited" and not detail:
            self._take_result()
        if outcome == "exited" and not exit_code and not self.has_result:
            outcome, detail = "missing-output", "its process exited before the function had returned"
        return [outcome, exit_code, detail, *rest]

    def _take_result(self) -> None:
        assert self._program.call
        limit = self._program.call.get("largest_result_in_journal", 0)  # An older worker reads results only from files.
        beginning = self._interpreter.result_file.read(limit + 1)
        self.has_result = bool(beginning)
        if len(beginning) > limit:
            self._interpreter.result_file.keep_as(self._result_path)
        else:
            self.small_result = beginning


def _usage(cpu_seconds: float, peak_kib: int, faults: int) -> resource.struct_rusage:
    return resource.struct_rusage((cpu_seconds, 0.0, peak_kib, 0, 0, 0, faults, *[0] * 9))
