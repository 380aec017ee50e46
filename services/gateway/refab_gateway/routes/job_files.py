"""Storing the inputs of jobs, and fetching what they made."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.requests.scheduler import GetJob
from refab_common.contracts.transfers import FindMissingFiles
from refab_common.limits import LARGEST_JOB_FILE
from refab_gateway.auth.callers import caller_of
from refab_gateway.backend import backend_of
from refab_gateway.filestore.store import JOB_FILES
from refab_gateway.http.io import parse, read_body, read_object, reply
from refab_gateway.routes.cluster import download

router = APIRouter()


@router.post("/job-files")
async def upload(request: Request) -> Response:
    stored = await (backend := backend_of(request)).files.add(read_body(request, LARGEST_JOB_FILE), JOB_FILES)
    await backend.holdings.note(caller_of(request), stored.digest)
    return reply(stored)


@router.post("/job-files/missing")
async def missing(request: Request) -> Response:
    """A file that only others have stored counts as missing."""
    backend, asked = backend_of(request), parse(FindMissingFiles, await read_object(request)).digests
    lacking = await backend.holdings.lacking(caller_of(request), asked) | set(await backend.files.lacking(asked))
    return reply(Files(digests=tuple(digest for digest in dict.fromkeys(asked) if digest in lacking)))


@router.get("/jobs/{id}/files/{digest}")
async def fetch(request: Request, id: str, digest: str) -> Response:
    backend = backend_of(request)
    caller_of(request).check_reading(job := await backend.ask(GetJob(job=job_id(*parse_job_id(id)))))
    await backend.holdings.check_made_by(job, digest)
    return await download(request, digest)
