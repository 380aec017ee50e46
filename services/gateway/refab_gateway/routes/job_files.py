"""Storing the inputs of jobs."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.transfers import FindMissingFiles
from refab_gateway.backend import backend_of
from refab_gateway.exchange import parse, read_object, reply
from refab_gateway.files import JOB_FILES

router = APIRouter()


@router.post("/job-files")
async def upload(request: Request) -> Response:
    return reply(await backend_of(request).files.add(request.stream(), JOB_FILES))


@router.post("/job-files/missing")
async def missing(request: Request) -> Response:
    query = parse(FindMissingFiles, await read_object(request))
    return reply(Files(digests=await backend_of(request).files.lacking(query.digests)))
