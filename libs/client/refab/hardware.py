"""The client's calls about nodes, devices and images."""

import re
from typing import Literal
from urllib.parse import quote

from refab.connection import Connection
from refab.replies import Devices, ListedImage, Nodes
from refab_common.contracts.base import Done
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.requests import DeviceView, Images, NodeView, Regions
from refab_common.contracts.resources import Image, RegionId
from refab_common.errors import BadInput, Refused

RegionAction = Literal["pin", "unpin", "drain", "resume", "program"]


class HardwareCalls(Connection):
    def nodes(self) -> list[NodeView]:
        return list(self._call(Nodes, "/nodes").nodes)

    def devices(self) -> list[DeviceView]:
        return list(self._call(Devices, "/devices").devices)

    def change_regions(self, target: str, action: RegionAction, image: str | None = None) -> list[RegionId]:
        """`target` is NODE/DEVICE/REGION, or NODE/DEVICE for all its regions. Only `program` takes an image."""
        return list(self._call(Regions, "/regions", parse_target(target) | {"action": action, "image": image}).regions)

    def images(self) -> list[ListedImage]:
        """The catalogue, and your own images."""
        found = self._call(Images, "/images")
        return [ListedImage(**dict(image), quarantined=found.quarantined.get(image.key)) for image in found.images]

    def add_image(self, config: ImageConfig) -> Image:
        """Uploads the image's file unless the cluster has it. An image of the same name is replaced."""
        from refab_devices.images import describe_image

        body = describe_image(config).model_dump(mode="json")
        try:
            return self._call(Image, "/images", body)
        except Refused:
            if config.file is None:
                raise
        self._upload(config.file)
        return self._call(Image, "/images", body)

    def change_image(self, name: str, action: Literal["remove", "resume"]) -> None:
        """`resume` lifts a quarantine."""
        self._call(Done, f"/images/{quote(name, safe='', errors='replace')}/{action}", {})


def parse_target(target: str) -> dict[str, object]:
    match = re.fullmatch(r"([\w.+-]+)/([\w.+-]+)(?:/([0-9]{1,4}))?/?", target, re.ASCII)
    if not match:
        raise BadInput(f"{target!r} is not a device or region; write it as `refab devices` does, like n1/fpga0/0")
    return {"node": match[1], "device": match[2], "index": match[3] and int(match[3])}
