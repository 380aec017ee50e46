"""The tree of node, device and region, and what is carved from it."""

from typing import Annotated, Literal

from pydantic import Field

from refab_common.contracts.base import Amount, Digest, Model, Name

FunctionCounts = dict[Name, Annotated[int, Field(ge=1, le=1024)]]


class Image(Model):
    name: Name
    type: str
    """The type of device that it fits."""
    functions: FunctionCounts
    file: Digest | None = None
    """Only the emulated driver can load an image that has no file."""
    format: str | None = None
    uuid: str | None = None
    part: str | None = None


class Region(Model):
    index: int
    image: Image | None = None
    generation: int = 0
    """The worker raises it whenever the content may have changed."""
    state: Literal["ready", "draining", "locked"] = "ready"
    """A draining region gets no new allocations, and is locked for a load once it has none."""


class Device(Model):
    name: str
    driver: str
    type: str
    fixed: bool = False
    regions: tuple[Region, ...]


class Gpu(Model):
    name: str
    model: str
    address: str
    """What selects it in CUDA_VISIBLE_DEVICES."""


NodeState = Literal["ready", "unreachable", "leaving", "stopped"]


class Node(Model):
    name: str
    worker: str
    """The incarnation of its worker."""
    state: NodeState = "ready"
    cpus: Amount
    memory_bytes: int
    labels: dict[str, str] = Field(default_factory=dict)
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()


class RegionId(Model):
    node: str
    device: str
    index: int

    def __str__(self) -> str:
        return f"{self.node}/{self.device}/{self.index}"


class Instance(Model):
    """One copy of a function in a region."""

    device: str
    region: int
    generation: int
    function: str
    instance: int


class GpuShare(Model):
    gpu: str
    share: float


class Allocation(Model):
    id: str
    shape: str
    node: str
    worker: str
    cpus: int | float
    memory_bytes: int
    gpus: tuple[GpuShare, ...] = ()
    instances: tuple[Instance, ...] = ()
