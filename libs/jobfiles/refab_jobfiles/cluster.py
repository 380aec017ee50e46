"""Reads a cluster file, which lists nodes, their devices and images, and checks that these fit together."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from refab_common.contracts.cluster import ClusterConfig, DeviceConfig, ImageConfig, NodeConfig
from refab_common.contracts.image_builds import ImageBuildConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_common.system.listings import find_sources
from refab_common.text_files.yaml_file import Location, YamlFile, suggest
from refab_devices.discovery import discovering_driver
from refab_devices.driver import driver_class, driver_names
from refab_devices.hdl.recipes import built_in_recipe
from refab_devices.images import describe_image, with_manifest


def read_cluster(path: Path, check_sources: bool = True) -> ClusterConfig:
    """Returns the checked file. Each image's path has been made absolute, and its manifest has been merged in.

    A worker passes `check_sources=False`, because its node need not have the sources of any image.
    """
    file = YamlFile(path)
    cluster = file.read(ClusterConfig)
    _check_names_differ(file, ("nodes",), cluster.nodes)
    _check_names_differ(file, ("images",), cluster.images)
    images = tuple(with_manifest(_with_absolute_file(image, path.parent)) for image in cluster.images)
    described = {}
    for index, image in enumerate(images):
        with _errors_at(file, ("images", index, "file") if image.file else ("images", index)):
            described[image.name] = describe_image(image)
    names_with_build = {image.name for image in images if image.build}
    for index, image in enumerate(images):
        if image.build and check_sources:
            _check_sources(file, ("images", index, "build"), image.build)
    for node_index, node in enumerate(cluster.nodes):
        location = ("nodes", node_index, "devices")
        _check_names_differ(file, location, node.devices)
        for index, device in enumerate(node.devices):
            if device.driver in driver_names():  # A plugin need only be installed on the node that has the device.
                with _errors_at(file, (*location, index)):
                    driver_class(device.driver).checked(device)
            if device.loaded in names_with_build:
                cause = "a device cannot start with an image that has a `build`"
                advice = f"remove `loaded`, or run `refab devices program NODE/DEVICE {device.loaded}` once it is built"
                raise file.error((*location, index, "loaded"), f"{cause}; {advice}")
            _check_loaded_image(file, (*location, index), device, described)
        for index, driver in enumerate(node.discover):
            with _errors_at(file, ("nodes", node_index, "discover", index)):
                discovering_driver(driver)
    return cluster.model_copy(update={"images": images})


@contextmanager
def _errors_at(file: YamlFile, location: Location) -> Iterator[None]:
    """Puts the file, the line and the keys of that location in front of any BadInput."""
    try:
        yield
    except BadInput as error:
        raise file.error(location, str(error)) from None


def _check_names_differ(
    file: YamlFile, location: Location, items: Sequence[NodeConfig | DeviceConfig | ImageConfig]
) -> None:
    first: dict[str, int] = {}
    for index, item in enumerate(items):
        if first.setdefault(item.name, index) != index:
            cause = f"{item.name!r} is already used on line {file.line((*location, first[item.name], 'name'))}"
            raise file.error((*location, index, "name"), f"{cause}; rename one of them")


def _with_absolute_file(image: ImageConfig, folder: Path) -> ImageConfig:
    if image.build:
        build = image.build.model_copy(update={"folder": (folder / os.path.expanduser(image.build.folder)).absolute()})
        return image.model_copy(update={"build": build})
    if image.file is None:
        return image
    return image.model_copy(update={"file": (folder / os.path.expanduser(image.file)).absolute()})


def _check_sources(file: YamlFile, location: Location, build: ImageBuildConfig) -> None:
    with _errors_at(file, (*location, "sources")):
        paths = [name for name, path in find_sources(build) if path.is_file()]
    if build.output in paths:
        cause = f"{build.output} is among the sources, where a stale copy could pass for the result"
        raise file.error((*location, "output"), f"{cause}; delete the file, or list the sources without it")
    if build.recipe:
        with _errors_at(file, location):
            built_in_recipe(build.recipe, paths, build.top or "")


def _check_loaded_image(file: YamlFile, location: Location, device: DeviceConfig, images: dict[str, Image]) -> None:
    """Checks the image that a device is said to hold when its worker starts."""
    if device.loaded is None:
        if device.fixed:
            raise file.error((*location, "fixed"), "a fixed device is never programmed; name its image with `loaded`")
    elif device.loaded not in images:
        advice = suggest(device.loaded, images) if images else "add it under `images`"
        raise file.error((*location, "loaded"), f"there is no image {device.loaded!r}; {advice}")
    elif device.type and (image := images[device.loaded]).type != device.type:
        # XRT is AMD's runtime for its cards. An image for it names the card's interface that it fits by a UUID.
        if device.driver == "xrt" and image.interface_uuid:
            return  # Only the card knows its interfaces, so its worker checks this before it loads the image.
        cause = f"image {device.loaded} fits type {image.type!r}, but this device has type {device.type!r}"
        raise file.error((*location, "loaded"), f"{cause}; load another image or correct a type")
