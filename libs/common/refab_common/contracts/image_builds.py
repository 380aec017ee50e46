"""Describes how an image is built from its sources, and defines the events and requests about that.

An *image build* runs a tool such as yosys or Vitis as a job. It has nothing to do with the *build* of the event
`build-requested`, which is a try at placing a job.
"""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from refab_common.contracts.base import (
    LEFT_OUT_IF_EMPTY,
    Amount,
    Command,
    Digest,
    Duration,
    Event,
    Model,
    Name,
    Reason,
    SideEffectRequest,
    Size,
    Text,
    UserModel,
    accept_single,
)
from refab_common.contracts.files import Input, PathText, inside
from refab_common.contracts.jobs import Attempt, JobSpec, State
from refab_common.contracts.matching import Selectors
from refab_common.contracts.resources import Image
from refab_common.contracts.sensitive import Sensitive
from refab_common.contracts.streams import literal
from refab_common.errors import BadInput

NOT_BUILT = "image-not-built"
BUILDING = "image-building"
BUILD_FAILED = "image-build-failed"
NO_BUILD_TOOLS = "no-build-tools"
"""These four are the codes of the reasons why an image is not there yet."""

BuildState = Literal["not-built", "building", "held", "built", "failed"]


class BuildMethod(UserModel):
    """How sources become an image file: by a built-in recipe and a top module, or by a command and its output."""

    recipe: Literal["icarus", "verilator", "ice40"] | None = None
    """Icarus and Verilator build for a simulated device, and `ice40` makes a bitstream for a Lattice iCE40 chip."""
    top: Text | None = Field(default=None, min_length=1, max_length=256)
    """The name of the design's top module."""
    command: Annotated[Text, Field(min_length=1)] | Annotated[tuple[Text, ...], Field(min_length=1)] | None = None
    """Text is run by `sh -c`, and a list is run as it is."""
    output: Annotated[PathText, AfterValidator(lambda path: inside(path, "the build's folder"))] | None = None
    """The image file that the command writes."""
    cpus: Amount | None = Field(default=None, gt=0)
    """How many CPUs the build's job asks for."""
    require: Selectors = ()
    """Selects the nodes that have the tools. The values of the labels that it names count as the tools' versions."""

    @model_validator(mode="after")
    def _is_recipe_or_command(self) -> Self:
        if bool(self.recipe) == bool(self.command):
            raise BadInput("give either a `recipe` (icarus, verilator or ice40) or a `command`")
        if self.recipe and not self.top:
            raise BadInput(f"the recipe {self.recipe} needs the name of the design's top module; add `top`")
        if self.recipe and self.output:
            raise BadInput("a recipe chooses its own output; remove `output`")
        if self.command and self.output in (None, "."):
            raise BadInput("name the image file that the command writes; add `output`")
        if self.command and self.top:
            raise BadInput("only a recipe takes `top`; remove it, or pass it within the command")
        return self


class ImageBuildConfig(BuildMethod):
    """The `build` of an image, as a cluster file gives it."""

    sources: Annotated[tuple[Path, ...], accept_single(str, Path), Field(min_length=1, max_length=1000)]
    """Files and folders. They keep their relative paths in the build's folder."""
    folder: Path = Path()
    """Where relative sources start. In a cluster file, it starts at that file's own folder."""
    memory: Size | None = None
    time: Duration | None = Field(default=None, gt=0, le=10**9)
    """The build's time limit."""

    @property
    def inputs(self) -> list[Input]:
        return [Input.model_validate({"source": literal(str(source))}) for source in self.sources]


class UploadedImageBuild(BuildMethod):
    """The `build` of an image, as the HTTP API takes it once the sources are in the file store."""

    sources: Digest
    """The digest of the *listing* of the source files, which is a stored file that names each of them."""
    memory_bytes: int | None = Field(default=None, gt=0, le=2**60)
    """How much memory the build's job asks for."""
    time_limit: float | None = Field(default=None, gt=0, le=10**9)
    """For how many seconds the build's job may run."""


class NewImage(Image):
    """An image for the catalogue. It has a stored `file`, a `build`, or neither if it is for emulated devices."""

    build: UploadedImageBuild | None = None
    """How to build the image from its sources."""


class ImageSource(Model):
    """All that the accelerator needs to have an image built."""

    image: Image
    """Its name, type and functions. It has no file."""
    recipe: str
    """The name of a built-in recipe, or `command`."""
    fingerprint: Digest
    """A hash of the sources, the command and the output's name."""
    spec: JobSpec
    """The job that builds it."""
    packages: dict[str, str] = Field(default_factory=dict)
    """What to install, by the label that a node then gets. It is known only for built-in recipes."""
    owner: Annotated[str, Sensitive.USER]
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    namespace: Name = "default"


class ImageBuildStatus(Model):
    """The state of an image that has sources."""

    image: str
    """The image's name."""
    recipe: str
    """How the sources are built."""
    sources: Digest
    """The SHA-256 that identifies the sources in the file store."""
    state: BuildState
    """It is `held` while its build job is."""
    job: str | None = None
    """The build job, once the scheduler has accepted it."""
    tools: dict[str, str] = Field(default_factory=dict)
    """The versions of the tools that the build uses."""
    reason: Reason | None = None
    """What the image waits for, or why its build failed."""
    admission_notes: Annotated[tuple[str, ...], Sensitive.OMITTED, LEFT_OUT_IF_EMPTY] = ()
    """What the site's admission webhook has changed in the build job, or has said about it."""


class AddImageSource(Command[Image], wire_type="add-image-source"):
    """Replaces an image of the same name. Nothing is built until a job needs the image."""

    service = "accelerator"
    source: ImageSource


class BuildImage(Command[ImageBuildStatus], wire_type="build-image"):
    """Starts an image build ahead of demand, or again after a failure. A built image is left as it is."""

    service = "accelerator"
    image: str


class KeptImage(Model):
    image: Image | None = None
    """The image with what its file says about it. It is null while the file is being copied, so ask again."""


class KeepBuiltImage(SideEffectRequest[KeptImage], wire_type="keep-built-image"):
    """Stores a build job's output as the file of an image."""

    service = "gateway"
    image: Image
    outputs: Digest
    """The listing of the job's outputs."""


class ImageSourceAdded(Event, wire_type="image-source-added"):
    """The image's name now stands for new sources. What was built or added under that name before is outdated."""

    image: Image


class NodeDescriptionsRequested(Event, wire_type="node-descriptions-requested"):
    """The accelerator begins to record the nodes' labels, and asks the inventory to repeat every node with them."""


class ImageBuildRequested(Event, wire_type="image-build-requested"):
    """The scheduler is to run this job, which builds the image."""

    build: str
    """The id of this try, which the other events about it repeat."""
    image: Image
    recipe: str
    tools: dict[str, str]
    spec: JobSpec
    owner: Annotated[str, Sensitive.USER]
    unix_user: Annotated[str | None, Sensitive.OMITTED] = None
    namespace: str


class ImageBuildCancelRequested(Event, wire_type="image-build-cancel-requested"):
    """The build is no longer needed, because its image was removed or changed, or because its tools have gone."""

    build: str
    image: Image


class ImageBuildJobChanged(Event, wire_type="image-build-job-changed"):
    """The scheduler reports on a build job. `job` is null if the scheduler refused it."""

    build: str
    job: str | None
    state: State
    reason: Reason | None = None
    attempt: Attempt | None = None
    """The last attempt of a job that has ended."""


class ImageBuilt(Event, wire_type="image-built"):
    """The build job's output is in the file store, and serves as the image."""

    build: str
    image: Image
    job: str
    tools: dict[str, str]


class ImageBuildFailed(Event, wire_type="image-build-failed"):
    """The build is not tried again until its image is changed or an operator asks for it."""

    build: str
    image: Image
    job: str | None
    reason: Reason
