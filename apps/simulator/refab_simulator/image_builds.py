"""Stands in for the gateway and the monitor during image builds, for a cluster in memory."""

from collections.abc import Sequence
from hashlib import sha256

from refab_accelerator.domain.image_builds import CollectImageBuild, ImageBuildCollected
from refab_common.contracts.image_builds import AddImageSource, ImageSource
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Image
from refab_simulator.bus import Bus
from refab_simulator.machine import Behaviour


class MemoryImageBuilds:
    """Adds image sources to the accelerator, and answers its effects with made-up build results."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.behaviours: dict[str, Behaviour] = {}
        """What a build job does, by the digest of its sources."""

    def add_source(self, image: Image, text: str, behaviour: Behaviour, require: Sequence[str], cpus: float) -> Image:
        digest = sha256(text.encode()).hexdigest()
        self.behaviours[digest] = behaviour
        spec = JobSpec(
            name=f"image-build-{image.name}",
            command=("build",),
            folder="/",
            sandbox=True,
            stored_inputs=digest,
            require=tuple(require),
            cpus=cpus,
        )
        source = ImageSource(image=image, recipe="command", fingerprint=digest, spec=spec, owner="operator")
        return self._bus.ask(AddImageSource(source=source))

    def perform(self, effect: object) -> None:
        """Reports a build's result. Each success gives a different file, as tools that record the time do."""
        if not isinstance(effect, CollectImageBuild):
            return
        if effect.succeeded:
            image = effect.image.model_copy(update={"file": sha256(effect.build.encode()).hexdigest()})
            notice = ImageBuildCollected(build=effect.build, image=image)
        else:
            notice = ImageBuildCollected(build=effect.build, error="top.v:3: syntax error")
        self._bus.tell("accelerator", notice)
