"""What the monitor answers."""

from pydantic import Field

from refab_common.contracts.base import Model, Query, Text
from refab_common.contracts.jobs import Stream
from refab_common.contracts.output import Gap
from refab_common.contracts.usage import Profile, Series, Usage


class Peak(Model):
    job: str
    attempt: int
    memory_bytes: int
    usage: Usage | None = None


class Peaks(Model):
    peaks: tuple[Peak, ...]


class GetPeaks(Query[Peaks], wire_type="get-peaks"):
    """The last that was heard of attempts that are running or were lost, given as job id and attempt number."""

    service = "monitor"
    attempts: tuple[tuple[str, int], ...] = ()


class GetSeries(Query[Series], wire_type="get-series"):
    service = "monitor"
    job: str
    attempt: int = Field(ge=1, lt=2**31)


class GetProfile(Query[Profile], wire_type="get-profile"):
    service = "monitor"
    owner: Text
    name: Text = Field(max_length=256)


MOST_OUTPUT_BYTES = 640 * 1024
"""As base64, this fits in a message."""


class OutputChunk(Model):
    model_config = Model.model_config | {"ser_json_bytes": "base64", "val_json_bytes": "base64"}

    data: bytes
    gap: Gap | None = None
    """In place of data, if the offset lies in one."""
    length: int
    """How far the monitor has had the stream."""
    path: str
    """The live file, on the monitor's machine."""


class ReadOutput(Query[OutputChunk], wire_type="read-output"):
    """Up to `size` bytes from `offset`. If there is nothing yet, waits up to `patience` seconds for some."""

    service = "monitor"
    job: str
    attempt: int = Field(ge=1)
    stream: Stream
    offset: int = Field(default=0, ge=0)
    size: int = Field(default=MOST_OUTPUT_BYTES, ge=0, le=MOST_OUTPUT_BYTES)
    patience: float = Field(default=0, ge=0, le=2)
