"""The cluster at a glance, the search for jobs, and what else the dashboard asks for."""

import asyncio

from fastapi import APIRouter, Request, Response
from starlette.responses import JSONResponse

from refab_common.contracts.api.watching import EventTypes
from refab_common.contracts.catalogue import event_types
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests.scheduler import JobPage
from refab_common.contracts.watching import GetActivity, SearchJobs
from refab_gateway.auth.callers import caller_of
from refab_gateway.auth.privacy import shown_jobs, shown_pools
from refab_gateway.backend import backend_of
from refab_gateway.http.io import parse, query_of, reply
from refab_gateway.queries.overview import make_overview
from refab_gateway.queries.usage import with_usage
from refab_gateway.routes.cluster import all_nodes
from refab_gateway.routes.pools import pools_if_known

router = APIRouter()


@router.get("/overview")
async def overview(request: Request) -> Response:
    backend = backend_of(request)
    activity, inventory = await asyncio.gather(backend.ask(GetActivity()), all_nodes(backend))
    return reply(make_overview(activity, inventory, shown_pools(caller_of(request), await pools_if_known(backend))))


@router.get("/health")
async def health(request: Request) -> Response:
    from refab_gateway.queries.health import examine

    return reply(await examine(backend_of(request)))


@router.get("/search")
async def search(request: Request) -> Response:
    """The scheduler looks through a part of its history at a time, and gets on with its work in between."""
    backend, query = backend_of(request), parse(SearchJobs, query_of(request))
    jobs: list[Job] = []
    before = query.before
    while True:
        page = await backend.ask(query.model_copy(update={"before": before, "limit": query.limit - len(jobs)}))
        jobs += page.jobs
        if page.next is None or len(jobs) == query.limit:
            return reply(JobPage(jobs=shown_jobs(caller_of(request), await with_usage(backend, jobs)), next=page.next))
        before = int(page.next)


@router.get("/event-types")
async def list_event_types() -> Response:
    return reply(EventTypes(types=tuple(sorted(event_types()))))


@router.get("/openapi.json")
async def openapi(request: Request) -> Response:
    from refab_gateway.http.openapi import document  # It builds the schema of every model.

    return JSONResponse(document(request.app))
