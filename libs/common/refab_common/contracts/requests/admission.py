"""The queries that the admission webhook needs between services."""

from pydantic import Field

from refab_common.contracts.base import Done, Model, Query
from refab_common.contracts.requests.scheduler import Submitted
from refab_common.contracts.requests.updates import Updated


class AdmissionStatus(Model):
    has_webhook: bool


class GetAdmissionStatus(Query[AdmissionStatus], wire_type="get-admission-status"):
    """Tells the workflow service whether every job that it reads from a file has to go through `PrepareTask`."""

    service = "gateway"


class ReviewNodePriorities(Query[Done], wire_type="review-node-priorities"):
    """Raises unless the webhook allows the priorities of the groups that a workflow has read from a file."""

    service = "gateway"
    owner: str
    namespace: str
    from_job: str | None = None
    """The job whose token started or last rescued the workflow."""
    priorities: dict[str, int]
    """The result of `extreme_priorities`."""


class EarlierReplies(Model):
    """The replies to the requests that the scheduler has accepted, by their keys."""

    submitted: dict[str, Submitted] = Field(default_factory=dict)
    updated: dict[str, Updated] = Field(default_factory=dict)


class FindEarlierReplies(Query[EarlierReplies], wire_type="find-earlier-replies"):
    """Looks up a user's idempotency keys, so that a repeated request is not put to the webhook a second time."""

    service = "scheduler"
    user: str
    keys: tuple[str, ...]
    update_of: str | None = None
    """For the keys of updates, the `job` of `UpdateJobs`. None for the keys of submissions."""
