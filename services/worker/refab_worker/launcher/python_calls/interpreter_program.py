"""The program of a warm interpreter. It runs as the job's user, in the Python that the job has chosen.

That Python may be old and need not have Refab, so this file uses only the standard library. It knows nothing about
pickles either. The call's file `setup` has the source of the submitter's own modules, and among them is a *runner*
with two functions: `prepare(files)` imports what a call needs, and `run(files, index, result)` makes the call and
returns the exit code. Both take the call's files as descriptors, by name.
"""

from __future__ import annotations

import sys

if sys.path[:1] == [""]:  # A file in the job's folder must not take the place of a module that is imported here.
    del sys.path[0]

import array
import gc
import json
import os
import socket
import time
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

LAUNCHER_DESCRIPTOR = 3
LARGEST_REQUEST = 1 << 16
MOST_DESCRIPTORS = 253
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


def receive(launcher: socket.socket) -> tuple[bytes, list[int]]:
    room = socket.CMSG_SPACE(4 * MOST_DESCRIPTORS)
    message, attached, _, _ = launcher.recvmsg(LARGEST_REQUEST, room, socket.MSG_CMSG_CLOEXEC)
    return message, list(array.array("i", attached[0][2])) if attached else []


def serve() -> None:
    launcher = socket.socket(fileno=LAUNCHER_DESCRIPTOR)
    launcher.set_inheritable(False)
    null = os.open(os.devnull, os.O_RDWR)
    runner = None
    prepared_files = None
    checked_modules = 0
    own_variables: dict[str, str] = {}
    while True:
        message, descriptors = receive(launcher)
        if not message:
            return
        began = time.process_time()
        request = json.loads(message)
        result = descriptors[3]
        files = {name: descriptors[at] for at, name in enumerate(request["files"], 4)}
        # The streams, folder and variables are set before the fork, so that they also apply to the imports.
        for number in range(3):
            os.dup2(descriptors[number], number)
        os.chdir(request["folder"])
        for name in own_variables.keys() - request["variables"].keys():
            os.environ.pop(name, None)
        changed = dict(request["variables"].items() - own_variables.items())
        own_variables = request["variables"]
        os.environ.update(changed)
        runner = runner or load_runner(files["setup"], result)
        if request["files"] != prepared_files:
            runner.prepare(files)
            prepared_files = request["files"]
            sys.stdout.flush()
            sys.stderr.flush()
        if len(sys.modules) != checked_modules:
            # If another program has started this one, as a container runtime does, the launcher cannot keep it warm.
            if request["pid"] != os.getpid() or not can_fork():
                launcher.close()
                os._exit(runner.run(files, request["index"], result))
            checked_modules = len(sys.modules)
            gc.freeze()  # Otherwise a collection in a fork would copy every page that holds an object.
        if not (pid := os.fork()):
            try:
                os.close(launcher.detach())
                os.setpgid(0, 0)
                os._exit(runner.run(files, request["index"], result))
            finally:
                os._exit(1)
        launcher.send(b'["forked",%d]' % pid)
        _, status, usage = os.wait4(pid, 0)
        # Whatever the parent writes while the fork lives has to be copied, so it tidies up only now.
        for descriptor in descriptors:
            os.close(descriptor)
        for number in range(3):
            os.dup2(null, number)
        seconds = usage.ru_utime + usage.ru_stime + time.process_time() - began
        launcher.send(b'["ended",%d,%f,%d,%d]' % (status, seconds, usage.ru_maxrss, usage.ru_minflt))


if __name__ == "__main__":
    serve()
