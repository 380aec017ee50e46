"""The HTTP application: its routes and its errors."""

from collections import Counter

from fastapi import Depends, FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refab_common.errors import BadInput, NotFound, RefabError
from refab_gateway.auth.roles import PREFIX, authorise, behind_tokens
from refab_gateway.backend import Backend, backend_of
from refab_gateway.http.io import error_reply, parse, query_of
from refab_gateway.http.rate_limits import paced_by_failures, paced_by_user
from refab_gateway.routes import (
    accounts,
    cluster,
    events,
    hosts,
    job_files,
    jobs,
    namespaces,
    pools,
    terminals,
    usage,
    watching,
    workflows,
)
from refab_gateway.settings import GatewaySettings


def make_api(backend: Backend, settings: GatewaySettings) -> ASGIApp:
    api = FastAPI(openapi_url=None, redirect_slashes=False, dependencies=[Depends(authorise)])
    api.state.backend = backend
    api.include_router(hosts.router, prefix=PREFIX)  # Or a node's removal would be taken for a change to `NODE/remove`.
    # The jobs' last route would take a terminal's for an action.
    for group in (terminals, workflows, usage, jobs, cluster, namespaces, pools, events, job_files, watching, accounts):
        api.include_router(group.router, prefix=PREFIX)
    api.add_api_route("/healthz", _health)
    api.add_api_route("/metrics", _metrics)
    for kind in (RefabError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _explain)
    guarded = behind_tokens(paced_by_user(api, settings.request_rate), backend.accounts)
    return _counted(paced_by_failures(guarded, settings.failed_login_rate), backend.replies)


async def _health() -> Response:
    return JSONResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    from refab_gateway.queries.metrics import (  # Only a cluster that is scraped pays for the library.
        MetricsQuery,
        scrape,
    )

    return await scrape(backend_of(request), parse(MetricsQuery, query_of(request)))


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RefabError):
        return error_reply(error)
    if isinstance(error, HTTPException):
        kind = NotFound if error.status_code == 404 else BadInput
        return error_reply(kind(f"there is no route {request.method} {request.url.path}"), error.status_code)
    return error_reply(RefabError(f"the request failed inside Refab ({error!r}); the gateway's log has more"))


def _counted(api: ASGIApp, replies: Counter[int]) -> ASGIApp:
    async def counted(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if "status" in message:
                replies[message["status"]] += 1
            await send(message)

        await api(scope, receive, count)

    return counted
