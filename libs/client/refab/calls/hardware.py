"""Adds the client's methods that list and change nodes, devices and images."""

import re
import time
from collections.abc import Iterable, Mapping
from typing import Literal

from refab.calls.image_builds import ImageBuildCalls
from refab.connection import path_segment, upload
from refab.operations.jobs import deadline_after
from refab.replies import Devices, ListedImage, Nodes
from refab_common.contracts.base import Done
from refab_common.contracts.cluster import ImageConfig, NodeConfig
from refab_common.contracts.matching import CORDONED, DRAINING, Taint
from refab_common.contracts.requests.accelerator import Images, Regions
from refab_common.contracts.requests.inventory import ChangeNode, DeviceView, NodeView
from refab_common.contracts.resources import Image, RegionId
from refab_common.errors import BadInput, Forbidden, NotFound, Refused
from refab_common.units import parse_duration
from refab_common.validation import checked

IDLE_POLL_SECONDS = 0.25

RegionAction = Literal["pin", "unpin", "drain", "resume", "program"]
Taints = str | Iterable[str | Taint]


class HardwareCalls(ImageBuildCalls):
    """The part of `Client` that is about nodes, FPGA regions and the catalogue of images."""

    def nodes(self) -> list[NodeView]:
        return list(self._call(Nodes, "/nodes").nodes)

    def change_node(
        self,
        name: str,
        *,
        taint: Taints = (),
        untaint: str | Iterable[str] = (),
        labels: Mapping[str, str | None] | None = None,
    ) -> NodeView:
        """Changes a node's taints and labels. `untaint` takes keys. A label of None is removed, and "" is a trait."""
        keys = [untaint] if isinstance(untaint, str) else list(untaint)
        change = checked(ChangeNode, node=name, taint=make_taints(taint), untaint=keys, labels=labels or {})
        return self._call(NodeView, f"/nodes/{path_segment(name)}", change.model_dump(mode="json", exclude={"node"}))

    def cordon(self, name: str) -> NodeView:
        """Starts no more jobs on the node. Its running jobs go on."""
        return self.change_node(name, taint=CORDONED)

    def drain(self, name: str, after: str | float = 0) -> NodeView:
        """Starts no more jobs on the node, and evicts its running jobs once `after` has passed."""
        return self.change_node(name, taint=make_taints(f"{DRAINING}:no-execute", after))

    def uncordon(self, name: str) -> NodeView:
        """Ends a cordon or a drain."""
        return self.change_node(name, untaint=[CORDONED, DRAINING])

    def wait_until_idle(self, *names: str, timeout: str | float | None = None) -> list[NodeView]:
        """Returns the nodes once nothing is allocated on them, or as they are at the timeout."""
        deadline = deadline_after(timeout)
        while True:
            known = {node.name: node for node in self.nodes()}
            if missing := [name for name in names if name not in known]:
                raise NotFound(f"there is no node {missing[0]}; `refab nodes` lists them")
            if not any(known[name].cpus.used for name in names) or time.monotonic() >= deadline:
                return [known[name] for name in names]
            time.sleep(IDLE_POLL_SECONDS)

    def devices(self) -> list[DeviceView]:
        return list(self._call(Devices, "/devices").devices)

    def change_regions(self, target: str, action: RegionAction, image: str | None = None) -> list[RegionId]:
        """Changes the regions of `target`, which is NODE/DEVICE/REGION, or NODE/DEVICE for all its regions.

        `drain` takes them out of service and `resume` puts them back. `pin` keeps their images loaded until `unpin`.
        `program` loads `image`, and is the only action that takes one.
        """
        return list(self._call(Regions, "/regions", parse_target(target) | {"action": action, "image": image}).regions)

    def images(self) -> list[ListedImage]:
        """Returns the images of the catalogue, and your own."""
        found = self._call(Images, "/images")
        return [
            ListedImage(**dict(image), quarantined=found.quarantined.get(image.key), build=found.builds.get(image.key))
            for image in found.images
        ]

    def add_image(self, config: ImageConfig) -> Image:
        """Uploads the image's file or sources, unless the cluster has them. An image of the same name is replaced."""
        from refab_devices.images import describe_image

        if config.build:
            return self._add_image_source(describe_image(config), config.build)
        body = describe_image(config).model_dump(mode="json")
        try:
            return self._call(Image, "/images", body)
        except Refused as refusal:
            if config.file is None or isinstance(refusal, Forbidden):
                raise
        self._perform(upload(config.file))
        return self._call(Image, "/images", body)

    def change_image(self, name: str, action: Literal["remove", "resume"]) -> None:
        """Removes an image, or with `resume` lifts its quarantine."""
        self._call(Done, f"/images/{path_segment(name)}/{action}", {})


def make_taints(taints: Taints, after: str | float = 0) -> list[Taint]:
    """Parses taints. `after` is for how long running jobs may stay before a `no-execute` taint evicts them."""
    made = checked(NodeConfig, name="any", taints=taints if isinstance(taints, str) else list(taints)).taints
    if not (seconds := parse_duration(after)):
        return list(made)
    if any(taint.effect != "no-execute" for taint in made):
        raise BadInput("only a no-execute taint evicts jobs after a time; write it like KEY:no-execute")
    return [taint.model_copy(update={"after": seconds}) for taint in made]


def parse_target(target: str) -> dict[str, object]:
    match = re.fullmatch(r"([\w.+-]+)/([\w.+-]+)(?:/([0-9]{1,4}))?/?", target, re.ASCII)
    if not match:
        raise BadInput(f"{target!r} is not a device or region; write it as `refab devices` does, like n1/fpga0/0")
    return {"node": match[1], "device": match[2], "index": match[3] and int(match[3])}
