"""The tree of node, device and region, and what is carved from it."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from refab_common.contracts.base import Amount, Digest, Model, Name, Reason, Time
from refab_common.contracts.matching import Taint

FunctionCounts = dict[Name, Annotated[int, Field(ge=1, le=1024)]]
# Cluster files and manifests are read with every value as text, so YAML's null arrives as a word.
_NameOrNull = Annotated[Name | None, BeforeValidator(lambda value: None if value in ("null", "~") else value)]
VirtualFunctionNames = Annotated[tuple[_NameOrNull, ...], Field(max_length=1024)]
"""The function behind each SR-IOV virtual function of a card, in their order. None marks one that no job gets."""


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
    owner: str | None = None
    """Set for a user's own file, which is known by its content and serves only jobs that bring it."""
    interface_uuid: str | None = None
    """The interface of the shell that it was built for, as 32 lower-case hex digits. It is read from the file."""
    slots: tuple[int, ...] = ()
    """The regions that it has a partial bitstream for. Empty if one bitstream fits any. It is read from the file."""
    virtual_functions: VirtualFunctionNames = ()
    """Empty if jobs reach all its instances through the card's own address."""
    virtual_function_driver: Name | None = None
    """The kernel driver to bind the virtual functions to, such as `vfio-pci`. None leaves that to the kernel."""

    def __eq__(self, other: object) -> bool:
        """Ignores the fields that follow from the file and that older workers leave out of their reports."""
        if not isinstance(other, Image):
            return NotImplemented
        ignored = {"interface_uuid": None, "slots": None}
        return self.__dict__ | ignored == other.__dict__ | ignored

    @property
    def key(self) -> str:
        """Unique among all images, unlike the name of a user's own."""
        return f"{self.owner}/{self.file}" if self.owner else self.name


class Region(Model):
    index: int
    image: Image | None = None
    generation: int = 0
    """The worker raises it whenever the content may have changed."""
    used_by: str | None = None
    """Who has had the whole region since its last reset. It is reset before it serves anyone else."""
    fault: str | None = None
    """What its health check reports."""
    state: Literal["ready", "draining", "locked"] = "ready"
    """A draining region gets no new allocations, and is locked for a load once it has none."""
    barred: Reason | None = None
    """Out of service, with the code `quarantined`, or `drained` by an operator."""
    pinned: bool = False
    """An operator has said that its image stays."""
    outdated_generation: int | None = None
    """The inventory sets it to `generation` when the image's sources have changed. A load thereby clears the mark."""

    @property
    def is_outdated(self) -> bool:
        return self.outdated_generation == self.generation

    @property
    def in_service(self) -> bool:
        return self.state == "ready" and not (self.barred or self.fault)

    @property
    def offers(self) -> FunctionCounts:
        """The functions that anyone's jobs may use."""
        if not self.image or self.image.owner or self.used_by or self.is_outdated:
            return {}
        return self.image.functions


class Device(Model):
    name: str
    driver: str
    type: str
    fixed: bool = False
    regions: tuple[Region, ...]
    interface_uuids: tuple[str, ...] = ()
    """The interfaces that its shell offers. Only XRT cards report them."""
    supports_virtual_functions: bool = False
    """Whether each instance can get an address of its own. An older worker would give every job the whole card."""

    def accepts(self, image: Image) -> bool:
        """Whether the image can be loaded on every region of this device."""
        return self.matches_type(image) and not self.unmet_need(image)

    def matches_type(self, image: Image) -> bool:
        """Whether the image names this type, or was built for this shell's interface."""
        return image.type == self.type or image.interface_uuid in self.interface_uuids

    def unmet_need(self, image: Image) -> str | None:
        """Why an image of the right type still cannot be loaded here, as a sentence. None if it can."""
        if image.virtual_functions and not self.supports_virtual_functions:
            return (
                f"image {image.name} has virtual functions, which {self.name} cannot enable; "
                "that takes a device with a PCI address and one region, and an up-to-date worker"
            )
        if image.slots and (lacking := [region.index for region in self.regions if region.index not in image.slots]):
            return (
                f"image {image.name} has no bitstream for slot {lacking[0]} of {self.name}; "
                f"build it for all {len(self.regions)} slots"
            )
        return None


class Gpu(Model):
    name: str
    model: str
    address: str
    """What selects it in CUDA_VISIBLE_DEVICES."""
    fault: str | None = None


NodeState = Literal["ready", "unreachable", "leaving", "stopped"]


class Node(Model):
    name: str
    worker: str
    """The incarnation of its worker."""
    state: NodeState = "ready"
    cpus: Amount
    memory_bytes: int
    disk_bytes: int = 0
    """For sandboxes."""
    labels: dict[str, str] = Field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    address: str | None = None
    """Where other nodes reach it, if not under its name."""
    gpus: tuple[Gpu, ...] = ()
    devices: tuple[Device, ...] = ()
    isolation: str | None = None
    """What keeps a job from devices that it was not granted, such as `cgroup v2`. None if nothing does."""
    ends_at: Time | None = None
    """When its worker interrupts the jobs that it still has."""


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


class WholeRegion(Model):
    """A region for one job alone, which may load images on it itself."""

    device: str
    region: int
    owner: str
    image: Image | None = None
    """What it must hold before the job starts. None takes it as it is."""
    functions: dict[str, int] = Field(default_factory=dict)
    """Those of the image that the job asked for."""

    def is_prepared(self, region: Region) -> bool:
        return region.used_by in (None, self.owner) and self.image in (None, region.image)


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
    whole: WholeRegion | None = None
    duration: float | None = None
    """Seconds that each of its jobs is expected to run."""
    local: bool = False
    """Its CPUs and memory do not count against its node's."""

    @property
    def regions(self) -> set[tuple[str, int]]:
        """Each as its device's name and its index."""
        return {(held.device, held.region) for held in (*self.instances, self.whole) if held}
