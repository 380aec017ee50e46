"""The queries that move jobs' files. They pass over the bus and are stored nowhere, so none can be found in an event.

One whose work outlasts a reply is answered with `done` false, and is then sent again.
"""

from pydantic import Field

from refab_common.contracts.base import Digest, Model, Query, SideEffectRequest
from refab_common.contracts.files import SUBMIT_SIDE, OfAttempt
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.requests.monitor import OutputChunk
from refab_common.limits import LARGEST_JOB_FILE


class OperationStatus(Model):
    done: bool = True
    listing: Digest | None = None


# The scheduler


class GetAssignedJob(Query[Job], OfAttempt, wire_type="get-assigned-job"):
    """Refused unless that node has that attempt now, started or not."""

    service = "scheduler"


class ListListingsInUse(Query[Files], wire_type="list-listings-in-use"):
    """The inputs and checkpoints of unfinished jobs, in order. An empty page is the last."""

    service = "scheduler"
    after: str = ""


# The gateway


class FindMissingFiles(Query[Files], wire_type="find-missing-files"):
    service = "gateway"
    digests: tuple[Digest, ...] = Field(max_length=5000)


class WriteFile(SideEffectRequest[OperationStatus], wire_type="write-file"):
    """Up to 512 KiB of a job's file. The last piece is done once the whole is stored."""

    model_config = OutputChunk.model_config

    service = "gateway"
    upload: str = Field(pattern="^[0-9a-f]{32}$")
    digest: Digest
    size: int = Field(ge=0, le=LARGEST_JOB_FILE)
    offset: int = Field(ge=0, le=LARGEST_JOB_FILE)
    data: bytes


# The submit side. It takes every path from the scheduler's spec, and serves only the node that has the attempt.


class StoreInputs(SideEffectRequest[OperationStatus], OfAttempt, wire_type="store-inputs"):
    """Those that were not stored at submit time."""

    service = SUBMIT_SIDE


class DeliverOutputs(SideEffectRequest[OperationStatus], OfAttempt, wire_type="deliver-outputs"):
    service = SUBMIT_SIDE
    outputs: Digest | None
    streams: Digest | None
    """A listing of the files `stdout` and `stderr`."""


class AwaitOutputs(Query[OperationStatus], OfAttempt, wire_type="await-outputs"):
    """For a job in a shared folder: until the submit side sees each output, at least as large as its node does."""

    service = SUBMIT_SIDE
    sizes: dict[str, int]


class Credentials(Model):
    model_config = OutputChunk.model_config

    contents: dict[str, bytes] = Field(repr=False)


class ReadCredentials(Query[Credentials], OfAttempt, wire_type="read-credentials"):
    service = SUBMIT_SIDE


# Programs written for the first release import this name.
Errand = OperationStatus
