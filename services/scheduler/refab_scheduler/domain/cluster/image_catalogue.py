"""What the scheduler knows about accelerator images, and which of them could serve a shape."""

from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.core import Core, Records

Flow = Literal["rebuild", "place-first"]
"""How a job gets an image loaded: it waits for a load and is then tried again, or it takes a whole region first."""


class ImageCatalogue:
    """The scheduler's copy of the accelerator's catalogue, which the core updates from that service's events."""

    def __init__(self, core: Core, flow: Flow) -> None:
        self._flow = flow
        self.images = Records(core, "images", Image)
        self.unusable = Records(core, "unusable-images", Reason)
        """Why an image cannot be loaded: it is not built yet, is quarantined, or was removed while jobs name it."""

    def alternatives(self, shape: Shape) -> list[Shape]:
        """The shapes that would serve this one, in the order in which to try them.

        In the `place-first` flow, a job that finds no free instance of its functions may instead take a whole region,
        with any image that offers them.
        """
        if shape.image and (current := self.images.get(shape.image.key, shape.image)) != shape.image:
            return [shape.model_copy(update={"image": current, "device_type": None, "id": shape.id})]
        # A gang may have more members than there are regions, and still fit if they share them.
        if self._flow == "rebuild" or not shape.functions or shape.gang:
            return [shape]
        fitting = [
            image
            for key, image in sorted(self.images.items())
            if key not in self.unusable
            and all(image.functions.get(name, 0) >= count for name, count in shape.functions.items())
        ]
        # The copies keep the id, since they stand for the same queue.
        kept = {"functions": {}, "id": shape.id}
        return [shape, *(shape.model_copy(update=kept | {"image": image}) for image in fitting)]
