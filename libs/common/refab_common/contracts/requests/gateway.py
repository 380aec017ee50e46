"""The request with which a worker reads the gateway's file store. `transfers.py` has those that write to it."""

from pydantic import Field

from refab_common.contracts.base import BYTES_AS_BASE64, Digest, Model, Query


class FileChunk(Model):
    model_config = BYTES_AS_BASE64

    data: bytes
    size: int
    """The size of the whole file."""


class ReadFile(Query[FileChunk], wire_type="read-file"):
    """Reads up to 512 KiB of a stored file."""

    service = "gateway"
    digest: Digest
    offset: int = Field(default=0, ge=0)
