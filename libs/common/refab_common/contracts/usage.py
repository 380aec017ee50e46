"""What a job uses, and what happens when that is more than it asked for."""

from typing import Literal, Self

from refab_common.contracts.base import Model, Time, UserModel
from refab_common.job_options.declaration import option
from refab_common.job_options.value_types import DURATION, TEXT
from refab_common.units import MIB

Method = Literal["cgroup v2", "cgroup v1", "proc"]
Resource = Literal["memory", "cpu"]
MemoryPolicy = Literal["warn", "suspend", "hold", "kill", "retry"]
CpuPolicy = Literal["warn", "throttle", "suspend"]

PACE = "refab.pace"
"""In a large pool, the monitor says on this subject how many seconds it wants between a job's samples."""

SMALLEST_STEP = 32 * MIB


def round_up(size: int) -> int:
    """To one of four steps in each doubling, so that jobs of like size share a shape."""
    step = max(SMALLEST_STEP, 1 << max(0, size.bit_length() - 3))
    return max(1, -(-size // step)) * step


def profile_of(owner: str, name: str) -> str:
    """The jobs whose peaks are pooled."""
    return f"{owner}/{name}"


class Overuse(UserModel):
    on_memory_overuse: MemoryPolicy = option(
        TEXT, "If the job exceeds its memory, warn, suspend, hold, kill, or retry with more.", "POLICY", default="warn"
    )
    """`hold` and `retry` end the attempt, and the next one asks for more."""
    on_cpu_overuse: CpuPolicy = option(
        TEXT, "If the job exceeds its CPUs, warn, throttle or suspend.", "POLICY", default="warn"
    )
    cpu_burst: float = option(
        DURATION, "Let the job use any number of CPUs for this long after it starts.", default=10, ge=0, le=10**9
    )
    """Seconds from its start in which a job may use any number of CPUs."""


_DEFAULTS = {name: field.default for name, field in Overuse.model_fields.items()}


def unusual_overuse(spec: Overuse) -> Overuse | None:
    """This part of a spec, unless it is the default."""
    own = {name: getattr(spec, name) for name in _DEFAULTS}
    return None if own == _DEFAULTS else Overuse(**own)


class Usage(Model):
    """What stands beside an attempt's peak. Each figure is for all of its processes."""

    method: Method
    peak_at: Time
    """When the peak was read."""
    peak_is_lower_bound: bool = False
    """The true peak may be more than 5% and 16 MiB higher."""
    resident_bytes: int = 0
    """At the last sample, and 0 once it has ended."""
    virtual_bytes: int | None = None
    """The largest that a sample saw, which HTCondor calls ImageSize."""
    file_cache_bytes: int | None = None
    """The largest that a sample saw. It is no part of the peak."""
    cpu_seconds: float = 0
    overused: tuple[Resource, ...] = ()

    def cut_short(self) -> Self:
        """For an attempt that was lost after this sample."""
        return self.model_copy(update={"peak_is_lower_bound": True, "resident_bytes": 0})


class Point(Model):
    """A stretch of an attempt's life. They grow with its age."""

    at: Time
    """Its end."""
    memory_bytes: int
    """The most within it."""
    cpu_seconds: float
    """Since the attempt began."""


class Series(Model):
    job: str
    attempt: int
    points: tuple[Point, ...]


class Profile(Model):
    """The latest attempts of one owner's jobs of one name."""

    name: str
    attempts: int
    peak_memory_bytes: dict[str, int]
    """By `p50`, `p95` and `max`. Empty without attempts, as is `cpus`."""
    cpus: dict[str, float]
    suggested_memory_bytes: int | None
