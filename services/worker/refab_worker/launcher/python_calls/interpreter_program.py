"""The program of a warm interpreter. It runs as the job's user, in the Python that the job has chosen.

That Python may be old and need not have Refab, so this file uses only the standard library. It knows nothing about
pickles either. The call's file `setup` has the source of the submitter's own modules, and among them is a *runner*
with two functions: `prepare(files)` imports what a call needs, and `run(files, index, result)` makes the call and
returns the exit code. Both take the call's files as descriptors, by name.

After a fork, the first write to each page of memory costs a page fault, in the parent too, and Python writes to every
object that it uses. Those faults are most of the cost of a short call, so the loop in `serve` does as little as it can.
"""

from __future__ import annotations

import sys

if sys.path[:1] == [""]:  # A file in the job's folder must not take the place of a module that is imported here.
    del sys.path[0]

import _socket  # `socket` would load more shared libraries, and each of those slows a fork.
import gc
import json
import marshal
import os
import time
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

LAUNCHER_DESCRIPTOR = 3
LARGEST_REQUEST = 1 << 16
ROOM_FOR_DESCRIPTORS = _socket.CMSG_SPACE(4 * 253)
OWN_DESCRIPTORS = 4
"""Every request has those of stdin, stdout, stderr and the result."""
WRONG_PYTHON = 126
GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/")
THREADS_THAT_ALLOW_A_FORK = ("jemalloc_bg_thd",)
"""Arrow, which pandas imports, starts this thread, and jemalloc does without it in a fork."""


class SentModules:
    """An importer for the modules whose source the submitter has sent."""

    def __init__(self, modules: dict[str, dict[str, str]]) -> None:
        self.modules = modules
        """An executor inside a call reads this, to send the same modules with its own calls."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        file = self.modules[name]["file"]
        spec = ModuleSpec(name, self, origin=file)  # type: ignore[arg-type]
        spec.has_location = True
        if os.path.basename(file) == "__init__.py":
            spec.submodule_search_locations = [os.path.dirname(file)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sent = self.modules[module.__name__]
        exec(compile(sent["source"], sent["file"], "exec", dont_inherit=True), module.__dict__)

    def get_source(self, name: str) -> str:
        """With this, a traceback shows the module's lines on a node that lacks its file."""
        return self.modules[name]["source"]


def load_runner(setup_file: int, result: int) -> ModuleType:
    with open(setup_file, "rb", closefd=False) as file:
        setup = json.load(file)
    here = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
    if here != setup["python"]:
        message = (
            f"the function was pickled by {setup['python']}, but {sys.executable} on {os.environ.get('REFAB_NODE')} is "
            f"{here}; name a Python of the same version with the executor's option python, conda or container"
        )
        print(f"refab: {message}", file=sys.stderr, flush=True)
        os.write(result, json.dumps({"code": "python-version", "message": message}).encode() + b"\n")
        os._exit(WRONG_PYTHON)
    sys.path[:0] = [folder for folder in setup["path"] if folder not in sys.path]
    sys.meta_path.insert(0, SentModules(setup["modules"]))
    return import_module(setup["runner"])


def import_for_call(runner: Any, files: dict[str, int], own_tmpdir: str | None) -> bool:
    """Imports what a call needs, with the TMPDIR that lasts as long as the interpreter.

    Returns False if a module has changed the working folder or TMPDIR. The next call would undo that change.
    """
    folder = os.stat(".")
    calls_tmpdir = os.environ.get("TMPDIR")
    if own_tmpdir:
        os.environ["TMPDIR"] = own_tmpdir
    runner.prepare(files)
    sys.stdout.flush()
    sys.stderr.flush()
    has_kept_tmpdir = os.environ.get("TMPDIR") == own_tmpdir
    if has_kept_tmpdir and calls_tmpdir:
        os.environ["TMPDIR"] = calls_tmpdir
    return has_kept_tmpdir and os.path.samestat(folder, os.stat("."))


def can_fork() -> bool:
    """Says whether a fork would work after the imports so far. It would lack their threads, processes and GPU."""
    # Some libraries, such as OpenBLAS, stop their threads when the process forks, and start them again on demand.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    return not (_has_children() or _has_other_threads() or _uses_gpu())


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _has_other_threads() -> bool:
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm") as name:
                if int(thread) != os.getpid() and name.read().strip() not in THREADS_THAT_ALLOW_A_FORK:
                    return True
        except OSError:  # The thread has just ended.
            continue
    return False


def _uses_gpu() -> bool:
    descriptors = os.listdir("/proc/self/fd")
    return any(os.path.realpath(f"/proc/self/fd/{one}").startswith(GPU_DEVICES) for one in descriptors)


class LockRepairs:
    """Skips the handlers that `threading` and `logging` run at a fork, for the interpreter's own forks only.

    They repair locks that other threads may hold. The interpreter has no such thread, and they would add a third to the
    cost of a short call. From Python 3.13 on, that of `threading` also renews the thread's id, and so has to run.
    """

    MODULES = ("logging", "threading") if sys.version_info < (3, 13) else ("logging",)

    def __init__(self) -> None:
        self.are_needed = True
        register = os.register_at_fork
        os.register_at_fork = lambda **handlers: register(**{at: self._guard(one) for at, one in handlers.items()})
        import_module("logging")  # It imports `threading`, and cloudpickle would import both anyway.
        os.register_at_fork = register

    def _guard(self, handler: Callable[[], object]) -> Callable[[], object]:
        if getattr(handler, "__module__", None) not in self.MODULES:
            return handler
        return lambda: self.are_needed and handler()


def enter_call(message: bytearray, descriptors: list[int]) -> int:
    """Gives this process the streams, the folder and the variables of a call. Returns the call's index."""
    index, folder, variables, _, _ = marshal.loads(message)
    os.dup2(descriptors[0], 0)
    os.dup2(descriptors[1], 1)
    os.dup2(descriptors[2], 2)
    os.chdir(folder)
    for name, value in variables:
        if value is None:
            os.environb.pop(name, None)
        else:  # This is what `os.environb[name] = value` does, with half as many page faults.
            os.putenv(name, value)
            os.environ._data[name] = value  # type: ignore[attr-defined]
    return int(index)


def leave_call() -> None:
    """Lets go of the streams and the folder of a call, which the interpreter outlives."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in range(3):
        os.dup2(null, number)
    os.close(null)
    os.chdir("/")


def serve() -> None:
    launcher = _socket.socket(fileno=LAUNCHER_DESCRIPTOR)
    os.set_inheritable(LAUNCHER_DESCRIPTOR, False)
    lock_repairs = LockRepairs()
    message = bytearray(LARGEST_REQUEST)  # `marshal` ignores what follows a request in it.
    runner: Any = None
    files: dict[str, int] = {}
    own_tmpdir = os.environ.get("TMPDIR")
    checked_modules = 0
    reported_seconds = time.process_time()
    while True:
        size, attached, _, _ = launcher.recvmsg_into([message], ROOM_FOR_DESCRIPTORS, _socket.MSG_CMSG_CLOEXEC)
        if not size:
            return
        descriptors = memoryview(attached[0][2]).cast("i").tolist()
        result = descriptors[3]
        brings_files = len(descriptors) > OWN_DESCRIPTORS
        if brings_files:
            for descriptor in files.values():
                os.close(descriptor)
            *_, names, started_pid = marshal.loads(message)
            files = {name: descriptors[at] for at, name in enumerate(names, OWN_DESCRIPTORS)}
            del descriptors[OWN_DESCRIPTORS:]
            index = enter_call(message, descriptors)  # The imports belong to this call.
            runner = runner or load_runner(files["setup"], result)
            # If another program has started this one, as a container runtime does, the launcher cannot keep it warm.
            can_stay = import_for_call(runner, files, own_tmpdir) and started_pid == os.getpid()
            if not can_stay or (len(sys.modules) != checked_modules and not can_fork()):
                launcher.close()
                os._exit(runner.run(files, index, result))
            checked_modules = len(sys.modules)
            gc.freeze()  # Otherwise a collection in a fork would copy every page that holds an object.
        lock_repairs.are_needed = False
        pid = os.fork()
        lock_repairs.are_needed = True
        if not pid:
            try:
                os.close(launcher.detach())
                os.setpgid(0, 0)
                if not brings_files:
                    index = enter_call(message, descriptors)
                os._exit(runner.run(files, index, result))
            finally:
                os._exit(1)
        launcher.send(b'["forked",%d]' % pid)
        _, status, usage = os.wait4(pid, 0)
        # Whatever the parent writes while the fork lives has to be copied, so it tidies up only now.
        for descriptor in descriptors:
            os.close(descriptor)
        if brings_files:
            leave_call()
        own_seconds = time.process_time() - reported_seconds
        reported_seconds += own_seconds
        seconds = usage.ru_utime + usage.ru_stime + own_seconds
        launcher.send(b'["ended",%d,%f,%d,%d]' % (status, seconds, usage.ru_maxrss, usage.ru_minflt))


if __name__ == "__main__":
    serve()
