"""What the scheduler knows of images, and the ways in which a shape can therefore be served."""

from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.resources import Image
from refab_common.core import Core, Records

Flow = Literal["rebuild", "place-first"]


class Catalogue:
    def __init__(self, core: Core, flow: Flow) -> None:
        self._flow = flow
        self.images = Records(core, "images", Image)
        self.unusable = Records(core, "unusable-images", Reason)
        """By key: quarantined, or removed while jobs still name it."""

    def ways(self, shape: Shape) -> list[Shape]:
        """To be tried in order. Placing first, functions that no free instance offers become a whole region."""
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
