"""Makes, joins and removes cgroups, always beneath the worker's own.

The launcher imports this module, so it must stay cheap to import.
"""

import errno
import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress

from refab_common.system.folders import TreeEntry, walk_tree

UNIFIED = "unified"
"""Our name for the single hierarchy of cgroup v2. A hierarchy of v1 is named by its controller, such as `devices`."""

LAUNCHER_PREFIX = "refab-launcher-"
"""Begins the name of a cgroup that a launcher makes to measure memory. The launcher's pid follows."""

WORKERS_LEAF = "refab-worker"
"""In cgroup v2 the worker moves into this child, because only a cgroup without processes can delegate a controller."""

REMOVAL_SECONDS = 5.0


def own_cgroup(hierarchy: str) -> str | None:
    """The folder of this process's cgroup. None if that hierarchy is not mounted where it can be seen."""
    memberships = (line.split(":", 2) for line in _lines("/proc/self/cgroup"))
    own = next((path for _, names, path in memberships if hierarchy in (names or UNIFIED).split(",")), None)
    if not own or ".." in own.split("/"):
        return None
    for line in _lines("/proc/self/mountinfo"):
        # The kernel writes a space in a path as an octal escape.
        words = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), word) for word in line.split(" ")]
        root, mounted_at = words[3:5]
        kind, _, options = words[-3:]
        hierarchies = {"cgroup": options.split(","), "cgroup2": [UNIFIED]}.get(kind, [])
        # A container may see only a part of the tree.
        if hierarchy in hierarchies and f"{own}/".startswith(f"{root.rstrip('/')}/"):
            return os.path.normpath(os.path.join(mounted_at, os.path.relpath(own, root)))
    return None


def parent_for(hierarchy: str) -> str | None:
    """The folder beneath which the worker makes cgroups."""
    own = own_cgroup(hierarchy)
    return own and own.removesuffix(f"/{WORKERS_LEAF}")


def join(cgroup: str) -> None:
    """Moves the calling process into the cgroup. The processes that it starts from now on are in it too."""
    with open(f"{cgroup}/cgroup.procs", "wb", buffering=0) as members:
        members.write(b"0")


class Cgroups:
    """The named cgroups that the worker has made.

    Before it makes one, it writes a symbolic link to it, called NAME@HIERARCHY, in the folder `links`. A restarted
    worker finds its cgroups by those links, even if it runs in another cgroup itself.
    """

    def __init__(self, links: str, prefix: str) -> None:
        os.makedirs(links, exist_ok=True)
        self._links = links
        self._prefix = prefix

    def make(self, name: str, hierarchy: str) -> str:
        if found := self.of(name).get(hierarchy):
            os.makedirs(found, exist_ok=True)
            return found
        if not (parent := parent_for(hierarchy)):
            raise FileNotFoundError(errno.ENOENT, f"the {hierarchy} hierarchy of cgroups is not mounted")
        cgroup = f"{parent}/{self._prefix}-{name}"
        os.symlink(cgroup, f"{self._links}/{name}@{hierarchy}")
        os.mkdir(cgroup)
        return cgroup

    def names(self) -> set[str]:
        return {link.rpartition("@")[0] for link in os.listdir(self._links)}

    def of(self, name: str) -> dict[str, str]:
        """The folders of the cgroups with this name, by hierarchy."""
        found = {}
        for owner, _, hierarchy in (link.rpartition("@") for link in os.listdir(self._links)):
            if owner == name:
                with suppress(FileNotFoundError):  # Another thread has removed it.
                    found[hierarchy] = os.readlink(f"{self._links}/{name}@{hierarchy}")
        return found

    def remove(self, name: str) -> None:
        """Removes the cgroups of this name, killing any job processes in them. If that fails, the link stays."""
        deadline = time.monotonic() + REMOVAL_SECONDS
        for hierarchy, cgroup in self.of(name).items():
            while os.path.exists(cgroup):
                try:
                    _kill_and_remove(cgroup)
                except OSError as error:
                    if error.errno != errno.EBUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
            os.unlink(f"{self._links}/{name}@{hierarchy}")


def members(cgroup: str) -> list[int]:
    """The pids in a cgroup. One from another pid namespace is listed as 0, and killing 0 would kill the worker."""
    pids = _lines(f"{cgroup}/cgroup.procs")
    with suppress(OSError):
        for inner in _inner_cgroups(cgroup):
            pids += _lines(f"/proc/self/fd/{inner.parent}/{inner.name}/cgroup.procs")
    return [pid for pid in map(int, pids) if pid]


def remove_if_empty(cgroup: str) -> None:
    with suppress(FileNotFoundError):
        for inner in _inner_cgroups(cgroup):
            os.rmdir(inner.name, dir_fd=inner.parent)
        os.rmdir(cgroup)


def _inner_cgroups(cgroup: str) -> Iterator[TreeEntry]:
    """The cgroups that a job has made inside its own, the deepest first."""
    if os.stat(cgroup).st_nlink != 2:  # A folder without subfolders has two links. That is the usual case.
        yield from (entry for entry in walk_tree(cgroup) if entry.is_folder)


def _kill_and_remove(cgroup: str) -> None:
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
