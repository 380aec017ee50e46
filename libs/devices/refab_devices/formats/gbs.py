"""Reads Intel `.gbs` files. Each holds one accelerator function (AFU) for a port of an OPAE card."""

from typing import BinaryIO
from uuid import UUID

from pydantic import Field

from refab_common.contracts.base import Model
from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_devices.formats.base import Contents, Format, read_exactly

SIGNED_MAGIC = (0xB6EAFD19).to_bytes(4, "little")
_MAGIC = b"XeonFPGA\xb7GBSv001"


class _Cluster(Model):
    """An entry of `accelerator-clusters`, Intel's description of a function. `contexts` counts its instances."""

    uuid: UUID = Field(alias="accelerator-type-uuid")
    name: str | None = None
    contexts: int = Field(default=1, alias="total-contexts")


class _AfuImage(Model):
    interface: UUID = Field(alias="interface-uuid")
    clusters: tuple[_Cluster] = Field(alias="accelerator-clusters")


class _Metadata(Model):
    image: _AfuImage = Field(alias="afu-image")


def _read(file: BinaryIO, size: int) -> Contents:
    length = int.from_bytes(read_exactly(file, len(_MAGIC) + 4)[-4:], "little")
    if length > MIB:
        raise BadInput(f"its header claims {length} bytes of metadata")
    image = _Metadata.model_validate_json(read_exactly(file, length).rstrip(b"\0")).image
    if file.tell() == size:
        raise BadInput("it has no configuration data")
    [cluster] = image.clusters
    return Contents(
        format="gbs",
        uuid=str(cluster.uuid),
        functions={str(cluster.uuid): cluster.contexts},  # Names are not unique, so the UUID is used.
        type=str(image.interface),
        design=cluster.name,
    )


GBS = Format(magic=_MAGIC, suffixes=(".gbs",), read=_read)
