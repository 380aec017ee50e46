"""A running job's terminal, relayed to its worker."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.scheduler import GetJob
from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.errors import Forbidden, Refused
from refab_gateway.auth.callers import caller_of
from refab_gateway.backend import backend_of
from refab_gateway.http.io import parse, query_of, read_object, reply

router = APIRouter()


@router.get("/jobs/{id}/terminal")
async def read(request: Request, id: str) -> Response:
    backend, query = backend_of(request), parse(ReadTerminal, query_of(request) | {"job": job_id(*parse_job_id(id))})
    if worker := await _worker_of(request, query.job):
        return reply(await backend.ask(query, service=worker))
    return reply(TerminalChunk(data=b"", offset=query.offset, ended=True))


@router.post("/jobs/{id}/terminal")
async def write(request: Request, id: str) -> Response:
    keys = parse(WriteTerminal, await read_object(request) | {"job": job_id(*parse_job_id(id))}, as_json=True)
    if worker := await _worker_of(request, keys.job):
        return reply(await backend_of(request).ask(keys, service=worker))
    raise Refused(f"job {keys.job} no longer runs")


async def _worker_of(request: Request, id: str) -> str | None:
    """None once the job no longer runs."""
    job = await backend_of(request).ask(GetJob(job=id))
    if job.owner != caller_of(request).name:
        raise Forbidden(f"job {id} belongs to {job.owner}, and only its owner may use its terminal")
    if not job.spec.terminal:
        raise Refused(f"job {id} has no terminal; `refab run --pty` starts a job that has one")
    if job.state == "pending":
        raise Refused(f"job {id} has not started; `refab why {id}` says why")
    return f"worker:{job.attempts[-1].node}" if job.state == "running" else None
