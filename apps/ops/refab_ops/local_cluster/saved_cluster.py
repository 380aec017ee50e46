"""Keeps a copy of the cluster file and its images in the home, so that workers can restart without the originals."""

import hashlib
import shutil
from pathlib import Path

import yaml

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.files import Listing
from refab_common.contracts.image_builds import ImageBuildConfig
from refab_common.errors import BadInput
from refab_common.system.listings import PathPlaceholders, Unpacking, find_sources, pack
from refab_devices.driver import driver_names
from refab_jobfiles.cluster import read_cluster
from refab_ops.local_cluster.home import HomePaths


def read_checked(path: Path) -> ClusterConfig:
    """Reads a cluster file, and refuses now what a worker or the accelerator would refuse later."""
    cluster = read_cluster(path)
    drivers = driver_names()
    for node in cluster.nodes:
        for device in node.devices:
            if device.driver not in drivers:
                raise BadInput(
                    f"{path}: device {device.name} of node {node.name} has the unknown driver {device.driver!r}; "
                    f"use one of: {', '.join(drivers)}"
                )
    return cluster


def copy_into(home: HomePaths, cluster: ClusterConfig) -> str:
    """Copies the images, and returns a cluster file that uses the copies. Equal clusters give equal text."""
    fields = cluster.model_dump(mode="json", exclude_defaults=True)
    for node in fields.get("nodes", ()):
        if "memory" in node:
            node["memory"] = f"{node['memory']}B"  # A bare number would be read as MiB.
        for entry in (*node.get("devices", ()), *node.get("taints", ())):
            # YAML would write a short duration with an exponent.
            entry |= {key: f"{entry[key]:f}s" for key in ("load_time", "load_timeout", "after") if key in entry}
    for image, config in zip(fields.get("images", ()), cluster.images, strict=True):
        if config.build:
            image["build"] |= _copy_sources(home, config.build)
        if "file" in image:
            image["file"] = str(_copy_image(home, Path(image["file"])).relative_to(home.cluster_file.parent))
    return yaml.safe_dump({"nodes": []} | fields)


def _copy_sources(home: HomePaths, build: ImageBuildConfig) -> dict[str, object]:
    """Returns the keys of the `build` that differ in the saved cluster file."""
    parcel = pack(find_sources(build))  # A parcel is a listing of files, with their contents by digest.
    copy = home.images / parcel.digest
    copy.mkdir(parents=True, exist_ok=True)
    with Unpacking(copy, durable=True) as unpacking:
        for entry in Listing.model_validate_json(parcel.listing).entries:
            unpacking.add(entry, parcel.files[entry.digest] if entry.digest else ())
        unpacking.finish()
    changed: dict[str, object] = {"folder": str(copy.relative_to(home.cluster_file.parent))}
    changed["sources"] = [PathPlaceholders().fill(one.target) for one in build.inputs]
    if build.memory:
        changed["memory"] = f"{build.memory}B"
    if build.time:
        changed["time"] = f"{build.time:f}s"
    return changed


def _copy_image(home: HomePaths, original: Path) -> Path:
    with original.open("rb") as file:
        copy = home.images / hashlib.file_digest(file, "sha256").hexdigest() / original.name
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, home.images / "draft").replace(copy)
    return copy
