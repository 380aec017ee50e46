"""The `refab images` commands, which manage the catalogue of FPGA images."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import refab
from refab_cli.output import (
    escaped,
    format_functions,
    notice,
    print_fields,
    print_json,
    print_report,
    print_result,
    print_table,
    say,
)
from refab_cli.parameters import JsonFlag, argument, flag, option
from refab_common.errors import BadInput, Refused
from refab_common.units import format_size

if TYPE_CHECKING:
    from refab.replies import ListedImage
    from refab_devices.images import ImageInfo

File = Annotated[Path, argument("FILE")]
Name = Annotated[str, argument("NAME", "Name an image of the catalogue, or else one of your own.")]

app = typer.Typer(name="images", help="Add, build, list, inspect and remove FPGA images.", no_args_is_help=True)


@app.command()
def add(
    file: File,
    name: Annotated[str | None, option("TEXT", "Give the image this name in place of the file's.")] = None,
    type: Annotated[str | None, option("TEXT", "Say which type of device the image fits.")] = None,
    function: Annotated[
        list[str] | None, option("NAME[:COUNT]", "Name a function that the image offers. Repeatable.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Add an image file, or the images of a cluster file.

    The sources of an image with a `build` are stored as they are now, and built when a job needs the image.
    Options override what the file and its manifest, FILE.yaml, say. An image of the same name is replaced.
    """
    from refab import ImageConfig
    from refab_common.validation import checked, parse_functions
    from refab_devices.images import default_name, describe_image
    from refab_jobfiles.cluster import read_cluster

    given = {"name": name, "type": type, "functions": parse_functions(function or ())}
    overrides = {key: value for key, value in given.items() if value}
    if file.suffix.lower() in (".yaml", ".yml") and file.with_suffix("").is_file():
        file = file.with_suffix("")  # It is that file's manifest.
    if is_cluster_file := file.suffix.lower() in (".yaml", ".yml"):
        described = [dict(image) for image in read_cluster(file).images]
        if not described:
            raise BadInput(f"{file} has no images; list them under `images`")
        if overrides and len(described) > 1:
            raise BadInput(f"{file} has {len(described)} images, and options describe one; edit the file instead")
    else:
        described = [{"name": default_name(file), "file": file}]
    configs = [checked(ImageConfig, **fields | overrides) for fields in described]
    describe_image(configs[0])  # This reports a broken file even if no cluster is running.
    client = refab.Client()
    added = [client.add_image(config) for config in configs]
    if json:
        print_json(added if is_cluster_file else added[0])
    else:
        _print_images([one for one in client.images() if not one.owner and one.name in {new.name for new in added}])
    devices = client.devices()
    types = sorted({device.type for device in devices})
    interfaces = {uuid for device in devices for uuid in device.interface_uuids}
    for image in added:
        if image.type not in types and image.interface_uuid not in interfaces:
            advice = f"the cluster has {', '.join(types)}, and --type overrides" if types else "the cluster has none"
            notice(f"warning: {image.name} fits devices of type {image.type}; {advice}")


@app.command("list")
def list_images(json: JsonFlag = False) -> None:
    """List the catalogue, and your own images."""
    print_report(
        json, refab.Client().images(), _print_list, if_empty="No images. Add one with `refab images add FILE`."
    )


def _print_list(images: "Sequence[ListedImage]") -> None:
    _print_images(images)
    for image in images:
        if image.quarantined:
            say(f"\n{escaped(image.quarantined.message)}; `refab images resume {image.name}` lifts that")
        if image.build and image.build.reason:
            say(f"\n{image.build.reason.message}")


@app.command()
def build(
    name: Annotated[str, argument("NAME", "Name an image of the catalogue that has a `build`.")],
    wait: Annotated[bool, flag("--wait", "Return when the build has ended; fail if it failed.")] = False,
    json: JsonFlag = False,
) -> None:
    """Build an image from its sources now, before a job needs it.

    A build that failed is tried again. An image that is already built is left as it is.
    """
    client = refab.Client()
    status = client.build_image(name)
    has_started = status.state == "building"
    while status.state == "building" and not status.job:  # The scheduler accepts the job a moment later.
        status = client.wait_for_image_build(name, timeout=0.25)
        if not wait:
            break
    if wait and has_started:
        if status.job:
            notice(f"Job {status.job} builds {name}; `refab logs -f {status.job}` follows its output.")
        status = client.wait_for_image_build(name)
    has_failed = status.state in ("failed", "not-built") or (wait and status.state == "held")
    if json:
        print_json(status)
    elif not has_failed:
        say(status.reason.message if status.reason else f"Image {name} is built")
    if has_failed:
        raise Refused(status.reason.message if status.reason else f"the build of {name} was cancelled")


@app.command()
def remove(name: Name, json: JsonFlag = False) -> None:
    """Remove an image. Regions that hold it keep it until their next load."""
    _change(name, "remove", "Removed", json)


@app.command()
def resume(name: Name, json: JsonFlag = False) -> None:
    """Let a quarantined image be loaded again."""
    _change(name, "resume", "Resumed", json)


@app.command()
def inspect(file: File, json: JsonFlag = False) -> None:
    """Show what an image file and its manifest say. It needs no cluster."""
    from refab_devices.images import inspect_image

    print_report(json, inspect_image(file), _print_info)


def _print_info(info: "ImageInfo") -> None:
    fields = {
        "Format": info.format,
        "Design": f"{info.design} (partial)" if info.partial else info.design,
        "UUID": info.uuid,
        "Part": info.part,
        "Platform": info.platform,
        "Interface UUID": info.interface_uuid,
        "AGFI": info.agfi,
        "Device type": info.type,
        "Functions": format_functions(info.functions) or "none",
        "Slots": ", ".join(map(str, info.slots)) or None,
        "Virtual functions": ", ".join(name or "unused" for name in info.virtual_functions) or None,
        "Size": format_size(info.size),
        "SHA-256": info.sha256,
    }
    print_fields(fields)


def _change(name: str, action: Literal["remove", "resume"], done: str, json: bool) -> None:
    refab.Client().change_image(name, action)
    print_result(json, {"action": action, "image": name}, f"{done} {name}")


def _format_of(image: "ListedImage") -> str:
    if image.build:
        return f"{image.build.recipe} ({image.build.state.replace('-', ' ')})"
    return image.format or "emulated"


def _print_images(images: "Sequence[ListedImage]") -> None:
    rows = []
    for image in images:
        functions = format_functions(image.functions) or None
        rows.append((image.name, image.owner, image.type, _format_of(image), image.file and image.file[:12], functions))
    print_table(["IMAGE", "OWNER", "TYPE", "FORMAT", "SHA-256", "FUNCTIONS"], rows, wrap=["IMAGE", "TYPE", "FUNCTIONS"])
