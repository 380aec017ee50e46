"""What the gateway answers."""

from pydantic import Field

from refab_common.contracts.base import Digest, Model, Query
from refab_common.contracts.requests.monitor import OutputChunk


class FileChunk(Model):
    model_config = OutputChunk.model_config

    data: bytes
    size: int


class ReadFile(Query[FileChunk], wire_type="read-file"):
    """Up to 512 KiB of a stored file, for a worker."""

    service = "gateway"
    digest: Digest
    offset: int = Field(default=0, ge=0)
