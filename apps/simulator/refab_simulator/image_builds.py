"""Stands in for the gateway and the monitor during image builds, for a cluster in memory."""

from collections.abc import Sequence
from hashlib import sha256

from refab_accelerator.domain.image_builds import CollectImageBuild, ImageBuildCollected
from refab_common.contracts.image_builds import ImageSource
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.resources import Image
from refab_simulator.bus import Bus
from refab_simulator.machine import Behaviour


class MemoryImageBuilds:
    """Makes up image sources, and answers the accelerator's effects with made-up build results."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.behaviours: dict[str, Behaviour] = {}
        """What a build job does, by the digest of its sources."""

    def source_for(self, image: Image, text: str, build: Behaviour, require: Sequence[str], cpus: float) -> ImageSource:
        """Makes up the image's sources from `text`, and notes what the job that builds them will do."""
        digest = sha256(text.encode()).hexdigest()
        self.behaviours[digest] = build
        spec = JobSpec(
            name=f"image-build-{image.name}",
            command=("build",),
            folder="/",
            sandbox=True,
            stored_inputs=digest,
            require=tuple(require),
            cpus=cpus,
        )
        return ImageSource(image=image, recipe="command", fingerprint=digest, spec=spec, owner="operator")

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
