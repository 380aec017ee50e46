"""Opens the files that a user has named for a job's stdin, stdout and stderr."""

import errno
import os
import stat

from refab_common.system.folders import apply_umask, make_folders
from refab_common.system.unix_users import opener


class UserFile:
    """A file for a job's stdout or stderr. A failed write is kept in `problem`, and does not stop the job."""

    def __init__(self, path: str, truncate: bool, umask: int | None = None) -> None:
        self._path = path
        self.problem: str | None = None
        if not os.path.exists(parent := os.path.dirname(path)):
            make_folders(parent, umask)
        is_new = not os.path.exists(path)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC if truncate else 0)
        self.descriptor = _open(path, flags, 0o666 & ~(umask or 0))
        if is_new:
            apply_umask(self.descriptor, os.path.dirname(path), 0o666, umask)

    def write(self, data: bytes) -> None:
        try:
            while data and not self.problem:
                data = data[os.write(self.descriptor, data) :]
        except OSError as error:
            self._record_problem(error)

    def close(self) -> None:
        try:
            os.close(self.descriptor)  # A network file system reports a full disk only now.
        except OSError as error:
            self._record_problem(error)

    def _record_problem(self, error: OSError) -> None:
        self.problem = self.problem or f"could not write all of {self._path:.300} ({error.strerror})"


class UserFiles:
    """The files that a job names for its streams. `streams` has the fields of `Streams`, with checked patterns."""

    def __init__(
        self, streams: dict[str, object], folder: str, job: str, attempt: int, node: str, umask: int | None = None
    ) -> None:
        self._umask = umask
        self._streams = streams
        self._folder = folder
        submission, _, index = job.partition(".")
        self._values = {"job": job, "submission": int(submission), "index": int(index or 0), "attempt": attempt}
        self._values["node"] = node
        self._in_array = bool(index)
        self._is_retry = attempt > 1

    def _path(self, name: str, **other: object) -> str:
        """The path of a stream, with placeholders such as `{job}` filled in. `other` overrides their values."""
        return os.path.join(self._folder, str(self._streams[name]).format_map(self._values | other))

    def stdin(self) -> int | None:
        if not self._streams["stdin"]:
            return None
        descriptor = _open(self._path("stdin"), os.O_RDONLY)
        os.set_blocking(descriptor, True)
        return descriptor

    def output(self, name: str, slurm_id: str | None = None) -> UserFile | None:
        """A path that has the job's `slurm_id` is the job's own. The scheduler has already filled that in."""
        if not self._streams[name]:
            return None
        path = self._path(name)
        if self._streams["stdin"] and _same(path, self._path("stdin")):
            raise OSError(errno.EINVAL, "it is the job's stdin too", path)
        # A file is not truncated if other jobs of the array, or an earlier attempt that is continued, have its path.
        shared = self._in_array and path == self._path(name, job="", index=-1) and not (slurm_id and slurm_id in path)
        continued = self._is_retry and self._streams["retry_output"] == "append" and path == self._path(name, attempt=0)
        return UserFile(path, truncate=not (self._streams["append"] or shared or continued), umask=self._umask)

    def merges(self) -> bool:
        """Whether stderr goes to stdout's file, which is open by now."""
        has_both = bool(self._streams["stdout"] and self._streams["stderr"])
        return has_both and _same(self._path("stdout"), self._path("stderr"))


def _same(one: str, other: str) -> bool:
    return os.path.isfile(one) and os.path.isfile(other) and os.path.samefile(one, other)


def _open(path: str, flags: int, mode: int = 0o666) -> int:
    """Refuses pipes and terminals, which could block the launcher, and its own streams by way of /dev/stdout."""
    if os.path.normpath(path).lstrip("/").startswith(("dev/std", "dev/fd/", "proc/self/")):
        raise OSError(errno.EINVAL, "it is not a file", path)
    descriptor = opener(path, flags | os.O_NONBLOCK | os.O_NOCTTY, mode)
    if stat.S_IFMT(os.fstat(descriptor).st_mode) not in (stat.S_IFREG, stat.S_IFCHR) or os.isatty(descriptor):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a file", path)
    return descriptor
