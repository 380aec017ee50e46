"""Makes, joins and removes cgroups, only ever beneath the worker's own. Launchers import it, so it stays light."""

import errno
import os
import re
import signal
import time
from contextlib import suppress

UNIFIED = "unified"
"""Names the hierarchy of cgroup v2. One of v1 is named by a controller, such as `devices`."""

WORKERS_LEAF = "refab-worker"
"""In cgroup v2 a worker moves down into this, so that its own cgroup can hand the memory controller down."""

REMOVAL_SECONDS = 5.0


def own_cgroup(hierarchy: str) -> str | None:
    """The folder of this process's cgroup. None if that hierarchy is not mounted where it can be seen."""
    memberships = (line.split(":", 2) for line in _lines("/proc/self/cgroup"))
    own = next((path for _, names, path in memberships if hierarchy in (names or UNIFIED).split(",")), None)
    if not own or ".." in own.split("/"):
        return None
    for line in _lines("/proc/self/mountinfo"):
        words = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), word) for word in line.split(" ")]
        (root, mounted_at), (kind, _, options) = words[3:5], words[-3:]
        hierarchies = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        # A container may see only a part of the tree.
        if hierarchy in hierarchies and f"{own}/".startswith(f"{root.rstrip('/')}/"):
            return os.path.normpath(os.path.join(mounted_at, os.path.relpath(own, root)))
    return None


def parent_for(hierarchy: str) -> str | None:
    """Where a worker makes cgroups."""
    own = own_cgroup(hierarchy)
    return own and own.removesuffix(f"/{WORKERS_LEAF}")


def join(cgroup: str) -> None:
    """Moves the calling process, and so all that it starts from now on."""
    with open(f"{cgroup}/cgroup.procs", "wb", buffering=0) as members:
        members.write(b"0")


def leave(cgroup: str) -> None:
    join(os.path.dirname(cgroup))


class Cgroups:
    """Each is noted before it is made, so a later worker finds it, even one that runs in another cgroup."""

    def __init__(self, notes: str, prefix: str) -> None:
        os.makedirs(notes, exist_ok=True)
        self._notes, self._prefix = notes, prefix

    def make(self, name: str, hierarchy: str) -> str:
        if found := self.of(name).get(hierarchy):
            os.makedirs(found, exist_ok=True)
            return found
        if not (parent := parent_for(hierarchy)):
            raise FileNotFoundError(errno.ENOENT, f"the {hierarchy} hierarchy of cgroups is not mounted")
        cgroup = f"{parent}/{self._prefix}-{name}"
        os.symlink(cgroup, f"{self._notes}/{name}@{hierarchy}")
        os.mkdir(cgroup)
        return cgroup

    def names(self) -> set[str]:
        return {note.rpartition("@")[0] for note in os.listdir(self._notes)}

    def of(self, name: str) -> dict[str, str]:
        """Its folders, by hierarchy."""
        found = {}
        for owner, _, hierarchy in (note.rpartition("@") for note in os.listdir(self._notes)):
            if owner == name:
                with suppress(FileNotFoundError):  # Another thread has removed it.
                    found[hierarchy] = os.readlink(f"{self._notes}/{name}@{hierarchy}")
        return found

    def remove(self, name: str) -> None:
        """Kills what is still inside, which only a job can have started. If that fails, the note stays."""
        deadline = time.monotonic() + REMOVAL_SECONDS
        for hierarchy, cgroup in self.of(name).items():
            while os.path.exists(cgroup):
                try:
                    _clear(cgroup)
                except OSError as error:
                    if error.errno != errno.EBUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
            os.unlink(f"{self._notes}/{name}@{hierarchy}")


def members(cgroup: str) -> list[int]:
    """A member of another pid namespace is listed as 0, which would name the worker's own group."""
    folders = (folder for folder, _, _ in os.walk(cgroup))  # A job may have made some of its own.
    return [pid for folder in folders for pid in map(int, _lines(f"{folder}/cgroup.procs")) if pid]


def remove_if_empty(cgroup: str) -> None:
    for folder, _, _ in os.walk(cgroup, topdown=False):
        os.rmdir(folder)


def _clear(cgroup: str) -> None:
    for pid in members(cgroup):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    remove_if_empty(cgroup)


def _lines(path: str) -> list[str]:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().splitlines()
    except FileNotFoundError:
        return []
