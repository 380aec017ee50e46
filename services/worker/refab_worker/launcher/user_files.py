"""The user's own files for a job's standard streams."""

import errno
import os
import stat

from refab_common.system.unix_users import opener


class UserFile:
    def __init__(self, path: str, truncate: bool) -> None:
        self.path = path
        self.problem: str | None = None
        if not os.path.exists(parent := os.path.dirname(path)):
            os.makedirs(parent, exist_ok=True)
        self.descriptor = _open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if truncate else 0))

    def write(self, data: bytes) -> None:
        try:
            while data and not self.problem:
                data = data[os.write(self.descriptor, data) :]
        except OSError as error:
            self._note(error)

    def close(self) -> None:
        try:
            os.close(self.descriptor)  # A network file system reports a full disk only now.
        except OSError as error:
            self._note(error)

    def _note(self, error: OSError) -> None:
        self.problem = self.problem or f"could not write all of {self.path:.300} ({error.strerror})"


class UserFiles:
    """`streams` is the contract of that name, whose patterns have been checked."""

    def __init__(self, streams: dict[str, object], folder: str, job: str, attempt: int, node: str) -> None:
        self._streams, self._folder = streams, folder
        submission, _, index = job.partition(".")
        self._values = {"job": job, "submission": int(submission), "index": int(index or 0), "attempt": attempt}
        self._values["node"] = node
        self._in_array, self._is_retry = bool(index), attempt > 1

    def _path(self, name: str, **other: object) -> str:
        return os.path.join(self._folder, str(self._streams[name]).format_map(self._values | other))

    def stdin(self) -> int | None:
        if not self._streams["stdin"]:
            return None
        descriptor = _open(self._path("stdin"), os.O_RDONLY)
        os.set_blocking(descriptor, True)
        return descriptor

    def output(self, name: str) -> UserFile | None:
        if not self._streams[name]:
            return None
        path = self._path(name)
        if self._streams["stdin"] and _same(path, self._path("stdin")):
            raise OSError(errno.EINVAL, "it is the job's stdin too", path)
        shared = self._in_array and path == self._path(name, job="", index=-1)
        continued = self._is_retry and self._streams["retry_output"] == "append" and path == self._path(name, attempt=0)
        return UserFile(path, truncate=not (self._streams["append"] or shared or continued))

    def merges(self) -> bool:
        """Whether stderr goes to stdout's file, which is open by now."""
        return bool(self._streams["stdout"] and self._streams["stderr"]) and _same(
            *map(self._path, ("stdout", "stderr"))
        )


def _same(one: str, other: str) -> bool:
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)


def _open(path: str, flags: int) -> int:
    """Never a pipe, a terminal, or the launcher's own streams by way of /dev/stdout: nothing may hold it up."""
    if os.path.normpath(path).lstrip("/").startswith(("dev/std", "dev/fd/", "proc/self/")):
        raise OSError(errno.EINVAL, "it is not a file", path)
    descriptor = opener(path, flags | os.O_NONBLOCK | os.O_NOCTTY)
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFCHR) or os.isatty(descriptor):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a file", path)
    return descriptor
