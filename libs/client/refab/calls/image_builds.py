"""Adds the client's methods for images that are built from source."""

import logging
import time

from refab.calls.files import FileCalls
from refab.connection import path_segment
from refab.operations.jobs import deadline_after
from refab.operations.submitting import store_missing
from refab_common.contracts.image_builds import ImageBuildConfig, ImageBuildStatus, NewImage, UploadedImageBuild
from refab_common.contracts.requests.accelerator import Images
from refab_common.contracts.resources import Image
from refab_common.errors import NotFound
from refab_common.system.listings import find_sources, pack

POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


class ImageBuildCalls(FileCalls):
    """The part of `Client` that uploads an image's sources, starts its build and waits for it."""

    def build_image(self, name: str) -> ImageBuildStatus:
        """Starts building an image ahead of demand, or again after a failure. A built image is left as it is."""
        return self._call(ImageBuildStatus, f"/images/{path_segment(name)}/build", {})

    def wait_for_image_build(self, name: str, timeout: str | float | None = None) -> ImageBuildStatus:
        """Returns once the image's build has ended or its job is held, or else at the timeout."""
        deadline = deadline_after(timeout)
        while True:
            if not (status := self._call(Images, "/images").builds.get(name)):
                raise NotFound(f"the catalogue has no image {name} with sources; `refab images list` shows what it has")
            if status.state != "building" or time.monotonic() >= deadline:
                return status
            time.sleep(POLL_SECONDS)

    def _add_image_source(self, image: Image, config: ImageBuildConfig) -> Image:
        content = pack(find_sources(config))
        self._perform(store_missing(content))
        build = UploadedImageBuild(
            **config.model_dump(include={"recipe", "top", "command", "output", "cpus", "require"}),
            sources=content.digest,
            memory_bytes=config.memory,
            time_limit=config.time,
        )
        added = self._call(Image, "/images", NewImage(**dict(image), build=build).model_dump(mode="json"))
        if status := self._call(Images, "/images").builds.get(added.name):
            for note in status.admission_notes:
                log.warning("the build of image %s: %s", added.name, note)
        return added
