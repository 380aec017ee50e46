"""Keeps new jobs off regions whose image was built from sources that have changed since."""

from refab_common.contracts.resources import Image, Node, Region
from refab_common.core import Core, Records
from refab_common.tree import map_regions

NOT_BUILT = "not built"
"""Stands in for the file of an image whose latest sources have not been built yet."""


class BuiltImages:
    """Remembers the current file of each image that is built from sources.

    A region that holds any other file of such an image is outdated.
    """

    def __init__(self, core: Core) -> None:
        self._current_files = Records(core, "built-image-files", str)

    def source_added(self, image: Image) -> None:
        self._current_files.put(image.key, NOT_BUILT)

    def image_added(self, image: Image) -> bool:
        """Records the image's new file, and returns whether the image is one that is built from sources."""
        if image.key in self._current_files:
            self._current_files.put(image.key, image.file or "")
        return image.key in self._current_files

    def with_outdated_marks(self, node: Node) -> Node:
        """The node with its outdated regions marked.

        A pinned region is never marked, because the operator who pinned it wants its image to keep serving.
        """
        if not (self._current_files and node.devices):
            return node
        fixed = {device.name for device in node.devices if device.fixed}

        def mark(device: str, region: Region) -> dict[str, object]:
            is_outdated = False
            if region.image and not (region.pinned or device in fixed):
                file = region.image.file or ""
                is_outdated = file != self._current_files.get(region.image.key, file)
            return {"outdated_generation": region.generation if is_outdated else None}

        return map_regions(node, mark)
