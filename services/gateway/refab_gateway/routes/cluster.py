"""Nodes, devices, images and files."""

import asyncio

from fastapi import APIRouter, Request, Response

from refab_common.contracts.api.replies import Devices, Nodes, Status
from refab_common.contracts.image_builds import AddImageSource, BuildImage, NewImage
from refab_common.contracts.requests.accelerator import AddImage, ChangeImage, ChangeRegions, ListImages
from refab_common.contracts.requests.gateway import ReadFile
from refab_common.contracts.requests.inventory import ChangeNode, ListNodes, NodePage
from refab_common.contracts.requests.scheduler import CountJobs
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, Refused
from refab_common.limits import LARGEST_IMAGE
from refab_gateway.auth.callers import caller_of
from refab_gateway.auth.privacy import shown_pools
from refab_gateway.backend import Backend, backend_of
from refab_gateway.http.io import BYTES, Streamed, Write, parse, read_body, read_object, reply
from refab_gateway.images.builds import source_of
from refab_gateway.routes.pools import pools_if_known

router = APIRouter()


@router.get("/status")
async def status(request: Request) -> Response:
    backend = backend_of(request)
    counts, inventory = await asyncio.gather(
        backend.ask(CountJobs(), retry_timeout=0), all_nodes(backend, retry_timeout=0)
    )
    workers = sum(node.state == "ready" for node in inventory.nodes)
    pools = shown_pools(caller_of(request), await pools_if_known(backend))
    return reply(Status(jobs=counts.jobs, workers=workers, pools=pools))


@router.get("/nodes")
async def nodes(request: Request) -> Response:
    return reply(Nodes(nodes=(await all_nodes(backend_of(request))).nodes))


@router.post("/nodes/{name:path}")
async def change_node(request: Request, name: str) -> Response:
    command = parse(ChangeNode, await read_object(request) | {"node": name})
    return reply(await backend_of(request).ask(command))


@router.get("/devices")
async def devices(request: Request) -> Response:
    return reply(Devices(devices=(await all_nodes(backend_of(request))).devices))


@router.post("/regions")
async def change_regions(request: Request) -> Response:
    backend = backend_of(request)
    command = parse(ChangeRegions, await read_object(request) | {"user": caller_of(request).name})
    if (command.action == "program") != bool(command.image):
        raise BadInput("the action `program`, and no other, takes an image")
    return reply(await backend.ask(command))


@router.get("/images")
async def images(request: Request) -> Response:
    return reply(await backend_of(request).ask(ListImages(owner=caller_of(request).name)))


@router.post("/images")
async def add_image(request: Request) -> Response:
    backend, new = backend_of(request), parse(NewImage, await read_object(request))
    image = Image(**dict(new))
    if image.owner is not None:
        raise BadInput("an image in the catalogue has no owner; a user's own file comes with a job")
    if new.build:
        source = await source_of(backend.files, caller_of(request), image, new.build)
        return reply(await backend.ask(AddImageSource(source=source)))
    if image.file and not await backend.files.claim(image.file):
        raise Refused(f"the file of image {image.name} is not in the store; upload it to /api/v1/files first")
    return reply(await backend.ask(AddImage(image=image)))


@router.post("/images/{name:path}/build")
async def build_image(request: Request, name: str) -> Response:
    return reply(await backend_of(request).ask(BuildImage(image=name)))


@router.post("/images/{name:path}/{action}")
async def change_image(request: Request, name: str, action: str) -> Response:
    caller = caller_of(request)
    fields = {"image": name, "action": action, "user": caller.name, "own_only": not caller.is_operator}
    command = parse(ChangeImage, fields)
    return reply(await backend_of(request).ask(command))


@router.post("/files")
async def upload(request: Request) -> Response:
    stored = await (backend := backend_of(request)).files.add(read_body(request, LARGEST_IMAGE))
    await backend.holdings.note(caller_of(request), stored.digest)
    return reply(stored)


@router.get("/files/{digest}")
async def download(request: Request, digest: str) -> Response:
    async def send(write: Write) -> None:
        async for data in backend_of(request).files.chunks(parse(ReadFile, {"digest": digest}).digest):
            await write(data)

    return Streamed(send, BYTES)


async def all_nodes(backend: Backend, retry_timeout: float = 2) -> NodePage:
    pages = [await backend.ask(ListNodes(), retry_timeout=retry_timeout)]
    while after := pages[-1].next:
        pages.append(await backend.ask(ListNodes(after=after), retry_timeout=retry_timeout))
    return NodePage(
        nodes=tuple(node for page in pages for node in page.nodes),
        devices=tuple(device for page in pages for device in page.devices),
    )
