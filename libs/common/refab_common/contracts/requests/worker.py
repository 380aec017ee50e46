"""What a worker answers. The sender names it: `worker:NODE`."""

from pydantic import Field

from refab_common.contracts.base import Done, Model, Query, SideEffectRequest
from refab_common.contracts.requests.monitor import OutputChunk


class TerminalChunk(Model):
    model_config = OutputChunk.model_config

    data: bytes
    offset: int
    """Where `data` begins. It is past the offset asked for if the worker no longer has those bytes."""
    ended: bool = False
    """The job has ended, and its logs have whatever is still unread."""


class ReadTerminal(Query[TerminalChunk], wire_type="read-terminal"):
    """What a job's terminal shows, without the detour through the monitor. Waits up to `patience` seconds for some."""

    job: str
    offset: int = Field(default=0, ge=0)
    patience: float = Field(default=0, ge=0, le=2)


class WriteTerminal(SideEffectRequest[Done], wire_type="write-terminal"):
    """Keys, a new size, or both. It is no command: what people type is never stored."""

    model_config = OutputChunk.model_config

    job: str
    offset: int = Field(default=0, ge=0)
    """How many bytes were typed before these, so that a repeated request types nothing twice."""
    data: bytes = Field(default=b"", max_length=65_536)
    size: tuple[int, int] | None = None
    """Rows and columns."""
