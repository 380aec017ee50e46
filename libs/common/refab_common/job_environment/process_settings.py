"""Carries the submitter's umask and soft resource limits to the job, as two variables of its stored environment.

A worker of an earlier release takes them for ordinary variables, and so runs the job as it always has.
"""

import os
import re
import resource
from collections.abc import Mapping
from contextlib import suppress

from refab_common.errors import BadInput

UMASK = "REFAB_UMASK"
"""The umask in octal, such as `027`."""
SOFT_LIMITS = "REFAB_SOFT_LIMITS"
"""Soft limits in the kernel's units, such as `nofile=1024,stack=unlimited`."""

RESOURCES: dict[str, int] = {
    name: getattr(resource, f"RLIMIT_{name.upper()}")
    for name in ("as", "core", "cpu", "data", "fsize", "memlock", "nofile", "nproc", "rss", "stack")
}
"""The limits that follow the submitter, which are those that Slurm passes on."""
UNLIMITED = 2**63 - 1


def as_number(limit: int) -> int:
    """Python gives an unlimited resource as -1, which would compare as the lowest limit."""
    return UNLIMITED if limit < 0 else limit


def own_process_settings() -> dict[str, str]:
    """Returns the variables that describe this process's umask and soft limits."""
    limits = {name: as_number(resource.getrlimit(number)[0]) for name, number in RESOURCES.items()}
    listed = ",".join(f"{name}={'unlimited' if limit == UNLIMITED else limit}" for name, limit in limits.items())
    return {UMASK: f"{own_umask():03o}", SOFT_LIMITS: listed}


def own_umask() -> int:
    """Prefers /proc, because `os.umask` can read the mask only by changing it, for all threads."""
    with suppress(OSError), open("/proc/self/status", "rb") as file:
        if found := re.search(rb"\nUmask:\s*(\d+)", file.read()):
            return int(found[1], 8)
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def parse_umask(variables: Mapping[str, str]) -> int | None:
    if not (text := variables.get(UMASK)):
        return None
    if not re.fullmatch("0?[0-7]{1,3}", text):
        raise BadInput(f"{UMASK}: {text!r} is not a umask; write it like 027")
    return int(text, 8)


def parse_soft_limits(variables: Mapping[str, str]) -> dict[str, int]:
    limits = {}
    for entry in filter(None, variables.get(SOFT_LIMITS, "").split(",")):
        name, _, value = entry.partition("=")
        if name not in RESOURCES or not re.fullmatch("[0-9]{1,20}|unlimited", value):
            known = ", ".join(RESOURCES)
            raise BadInput(f"{SOFT_LIMITS}: {entry!r} is not a limit; write it like nofile=1024, for one of {known}")
        limits[name] = UNLIMITED if value == "unlimited" else int(value)
    return limits


def process_settings_in(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: variables[name] for name in (UMASK, SOFT_LIMITS) if name in variables}
