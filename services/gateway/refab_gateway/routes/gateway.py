"""The routes for monitoring tools, and the one that describes the API."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from refab_common.contracts.base import Model
from refab_gateway.http.routing import RouteGroup
from refab_gateway.routes.parameters import CurrentBackend, FromQuery

group = RouteGroup("Gateway")


@group.get("/healthz", prefix="", name="_health", role="anyone", media_types=("application/json",))
async def is_running() -> Response:
    """Check that the gateway runs."""
    return JSONResponse({"status": "ok"})


class MetricsQuery(Model):
    workers: bool = True
    """Whether to ask every worker too."""


@group.get("/metrics", prefix="", name="_metrics", role="viewer", media_types=("text/plain",))
async def metrics(query: FromQuery[MetricsQuery], backend: CurrentBackend) -> Response:
    """Collect the Prometheus metrics of every service."""
    from refab_gateway.queries.metrics import scrape  # Its library is slow to import, and often not needed.

    return await scrape(backend, query.workers)


@group.get("/openapi.json", role="viewer", media_types=("application/json",))
async def openapi(request: Request) -> Response:
    """Describe this API as an OpenAPI document."""
    return JSONResponse(request.app.state.openapi_document())
