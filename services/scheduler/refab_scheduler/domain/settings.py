"""The scheduler's REFAB_* variables."""

from pydantic import Field

from refab_common.batching import DEFAULT_LINGER_SECONDS
from refab_common.contracts.base import Duration, Model
from refab_scheduler.domain.cluster.image_catalogue import Flow


class SchedulerSettings(Model):
    policy: str = "default"
    """A built-in one, a YAML file, or JSON."""
    flow: Flow = "rebuild"
    """With `place-first`, a job that needs a load gets a whole region by type, and waits there for its image."""
    unreachable_toleration: Duration = 60.0
    """How long jobs are left on an unreachable node before they run elsewhere."""
    region_keep: Duration = 10.0
    queue_horizon: Duration = 0.2
    """How much work is queued ahead on an allocation."""
    queue_depth: int = Field(default=128, ge=1, le=1000)
    linger: Duration = DEFAULT_LINGER_SECONDS
    """How long an idle allocation that nobody else wants waits for its shape's next job."""
