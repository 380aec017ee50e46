"""Starts a job with its submitter's umask and soft resource limits.

`posix_spawn` cannot set them for the child, so the launcher takes them on itself for the moment of the spawn. Only soft
limits change, so it can always go back. Its own files and measurements are never subject to them.
"""

import os
import resource
from collections.abc import Mapping

from refab_common.job_environment.process_settings import (
    RESOURCES,
    UNLIMITED,
    as_number,
    parse_soft_limits,
    parse_umask,
)

LOWEST_LIMITS = {"as": 64 << 20, "data": 32 << 20, "stack": 256 << 10, "nofile": 32}
"""Under lower limits than these, the launcher itself could fail while it spawns the job."""


class SubmitterSettings:
    """A context manager in which the launcher has the umask and the limits that a job's environment asks for."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self.umask = parse_umask(variables)
        self._limits: list[tuple[int, int, int, int]] = []
        """For each limit that differs: the resource, the job's soft limit, the launcher's, and the hard limit."""
        for name, wanted in parse_soft_limits(variables).items():
            own, hard = resource.getrlimit(RESOURCES[name])
            soft = min(max(wanted, LOWEST_LIMITS.get(name, 0)), as_number(hard))
            if soft != as_number(own):
                self._limits.append((RESOURCES[name], resource.RLIM_INFINITY if soft == UNLIMITED else soft, own, hard))

    def __enter__(self) -> None:
        if self.umask is not None:
            self._own_umask = os.umask(self.umask)
        for number, soft, _, hard in self._limits:
            resource.setrlimit(number, (soft, hard))

    def __exit__(self, *error: object) -> None:
        for number, _, own, hard in self._limits:
            resource.setrlimit(number, (own, hard))
        if self.umask is not None:
            os.umask(self._own_umask)
