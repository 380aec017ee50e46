"""The scheduler's settings, each of which is read from a REFAB_* environment variable."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from refab_common.batching import DEFAULT_LINGER_SECONDS
from refab_common.contracts.base import Duration, Model
from refab_common.errors import BadInput
from refab_common.units import parse_size
from refab_scheduler.domain.cluster.image_catalogue import Flow


def _checked_size(given: object) -> str:
    if not 0 < parse_size(str(given)) <= 2**40:
        raise BadInput("it must be above 0 and at most 1T")
    return str(given)


class SchedulerSettings(Model):
    policy: str = "default"
    """The name of a built-in policy, the path of a YAML file, or a policy as JSON."""
    flow: Flow = "rebuild"
    """With `place-first`, a job that needs a load gets a whole region by type, and waits there for its image."""
    unreachable_toleration: Duration = 60.0
    """How long jobs are left on an unreachable node before they run elsewhere."""
    longest_eviction_warning: Duration = 120.0
    """The longest time for which a job's warning signal can put off its eviction."""
    default_memory_per_cpu: Annotated[str, BeforeValidator(_checked_size)] | None = None
    """The memory for each CPU of a batch script that names none. It stays text, since a bare number means MiB."""
    region_keep: Duration = 10.0
    """How long a freshly loaded region is reserved for the shape that it was loaded for."""
    reservation_grace: Duration = 30.0
    """How long before an advance reservation needs its resources the jobs in its way get SIGTERM."""
    reservation_release_after: Duration = Field(default=3600.0, ge=1)
    """How long an advance reservation stays active without a job, unless it was added with a time of its own."""
    queue_horizon: Duration = 0.2
    """How many seconds of work an allocation prefetches."""
    queue_depth: int = Field(default=256, ge=1, le=1000)
    """The most jobs that an allocation holds at once."""
    linger: Duration = DEFAULT_LINGER_SECONDS
    """How long an idle allocation that nobody else wants waits for its shape's next job."""
