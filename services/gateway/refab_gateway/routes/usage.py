"""What jobs have used."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.jobs import job_id, parse_job_id
from refab_common.contracts.requests.monitor import GetProfile, GetSeries
from refab_common.contracts.requests.scheduler import GetJob
from refab_common.contracts.workflows import Describe
from refab_common.errors import BadInput, NotFound
from refab_common.units import plural
from refab_gateway.auth.callers import caller_of
from refab_gateway.backend import backend_of
from refab_gateway.http.io import parse, query_of, reply
from refab_gateway.queries.workflows import stands_for_nodes

router = APIRouter()


@router.get("/jobs/{id}/usage")
async def series(request: Request, id: str) -> Response:
    backend = backend_of(request)
    job = await backend.ask(GetJob(job=job_id(*parse_job_id(id))))
    if job.counts:
        raise BadInput(f"job {job.id} is an array; name one of its jobs, as {job.id}.INDEX")
    query = parse(GetSeries, {"attempt": max(1, len(job.attempts)), **query_of(request), "job": job.id})
    if query.attempt > len(job.attempts):
        raise NotFound(f"job {job.id} has had {plural(len(job.attempts), 'attempt')}")
    if stands_for_nodes(job) and (current := (await backend.ask(Describe(id=job.id))).current):
        query = query.model_copy(update={"job": current})
    return reply(await backend.ask(query))


@router.get("/usage")
async def profile(request: Request) -> Response:
    backend = backend_of(request)
    query = parse(GetProfile, {"owner": caller_of(request).name, **query_of(request)})
    return reply(await backend.ask(query))
