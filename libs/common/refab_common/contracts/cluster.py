"""How an operator describes nodes and images."""

from pathlib import Path

from pydantic import Field

from refab_common.contracts.base import Amount, Duration, Name, Size, UserModel
from refab_common.contracts.resources import FunctionCounts


class DeviceConfig(UserModel):
    name: Name
    driver: str
    type: str
    regions: int = Field(default=1, ge=1, le=64)
    loaded: str | None = None
    """The name of the image that its regions start with."""
    fixed: bool = False
    load_time: Duration = 0.0
    fail_loads: int = Field(default=0, ge=0)


class NodeConfig(UserModel):
    name: Name
    cpus: Amount | None = None
    """Left out, as `memory` may be too, it is what the machine has."""
    memory: Size | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    devices: tuple[DeviceConfig, ...] = ()


class ImageConfig(UserModel):
    name: Name
    type: str | None = None
    """Left out, as `functions` may be too, it is read from the file."""
    functions: FunctionCounts | None = None
    file: Path | None = None


class ClusterConfig(UserModel):
    nodes: tuple[NodeConfig, ...] = ()
    images: tuple[ImageConfig, ...] = ()
