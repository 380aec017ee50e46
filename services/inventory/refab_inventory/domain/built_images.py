"""Keeps new jobs off regions whose image was built from sources that have changed since."""

from refab_common.contracts.resources import Image, Node, Region
from refab_common.core import Core, Records
from refab_common.tree import map_regions

NOT_BUILT = "not built"


class BuiltImages:
    """The current file of each image that has had sources. A region that holds another file of it is outdated."""

    def __init__(self, core: Core) -> None:
        self._current_files = Records(core, "built-image-files", str)

    def source_added(self, image: Image) -> None:
        self._current_files.put(image.key, NOT_BUILT)

    def image_added(self, image: Image) -> bool:
        """Returns whether the image is one that has had sources."""
        if image.key in self._current_files:
            self._current_files.put(image.key, image.file or "")
        return image.key in self._current_files

    def marked(self, node: Node) -> Node:
        """The node with its outdated regions marked. An operator who pins a region wants its image to keep serving."""
        if not (self._current_files and node.devices):
            return node
        fixed = {device.name for device in node.devices if device.fixed}

        def mark(device: str, region: Region) -> dict[str, object]:
            file = (region.image and region.image.file) or ""
            current = self._current_files.get(region.image.key, file) if region.image else file
            is_outdated = file != current and not (region.pinned or device in fixed)
            return {"outdated_generation": region.generation if is_outdated else None}

        return map_regions(node, mark)
