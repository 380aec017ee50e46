"""The least role that each route needs, and the guard that holds every request to it.

A route that is not named here is refused to all. What depends on a job's owner or namespace, its route checks.
"""

from typing import Literal, get_args

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from refab_common.contracts.api.accounts import Role
from refab_common.errors import Forbidden, RefabError, Refused
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.callers import CALLER, caller_of
from refab_gateway.http.io import error_reply
from refab_gateway.routes.dashboard import load_pages

PREFIX = "/api/v1"

RIGHTS: dict[str, Role | Literal["anyone"]] = {
    # These take no user's token, so their paths have no parameters.
    "GET /healthz": "anyone",
    "POST /join": "anyone",
    # Looking
    "GET /status": "viewer",
    "GET /overview": "viewer",
    "GET /metrics": "viewer",
    "GET /openapi.json": "viewer",
    "GET /nodes": "viewer",
    "GET /devices": "viewer",
    "GET /images": "viewer",
    "GET /namespaces": "viewer",
    "GET /policy": "viewer",
    "GET /pools": "viewer",
    "GET /jobs": "viewer",
    "GET /search": "viewer",
    "POST /jobs/wait": "viewer",
    "GET /jobs/{id}": "viewer",
    "GET /jobs/{id}/why": "viewer",
    "GET /jobs/{id}/waited": "viewer",
    "GET /jobs/{id}/story": "viewer",
    "GET /jobs/{id}/logs": "viewer",
    "GET /jobs/{id}/files/{digest}": "viewer",
    "GET /jobs/{id}/usage": "viewer",
    "GET /usage": "viewer",
    "GET /workflows": "viewer",
    "GET /workflows/{id}/graph": "viewer",
    "GET /events": "viewer",
    "GET /event-types": "viewer",
    "GET /whoami": "viewer",
    "GET /tokens": "viewer",
    "POST /tokens/{id}/revoke": "viewer",
    # Working
    "POST /jobs": "user",
    "POST /jobs/{id}/{action}": "user",
    "GET /jobs/{id}/terminal": "user",
    "POST /jobs/{id}/terminal": "user",
    "POST /ids": "user",
    "POST /drafts/{draft}": "user",
    "POST /workflows": "user",
    "POST /workflows/{id}/rescue": "user",
    "POST /files": "user",
    "POST /job-files": "user",
    "POST /job-files/missing": "user",
    "POST /images/{name}/{action}": "user",
    "POST /tokens": "user",
    # Operating
    "POST /nodes/{name}": "operator",
    "POST /regions": "operator",
    "POST /images": "operator",
    "POST /images/{name}/build": "operator",
    "POST /namespaces/{name}": "operator",
    "POST /namespaces/{name}/remove": "operator",
    "POST /pools": "operator",
    "POST /pools/{name}/{action}": "operator",
    "POST /join-tokens": "operator",
    "POST /nodes/{name}/remove": "operator",
    "GET /observers": "operator",
    "POST /observers": "operator",
    "POST /observers/{name}/remove": "operator",
    "GET /files/{digest}": "operator",
    "GET /health": "operator",
    "GET /set-aside": "operator",
    "POST /set-aside": "operator",
    "GET /users": "operator",
    "POST /users": "operator",
    "POST /users/{name}": "operator",
    "POST /users/{name}/remove": "operator",
}

_RANKS = {role: rank for rank, role in enumerate(get_args(Role))}
_OPEN = {key.partition(" ")[2] for key, least in RIGHTS.items() if least == "anyone"}


async def authorise(request: Request) -> None:
    route = f"{request.method} {request.scope['route'].path_format.removeprefix(PREFIX)}"
    if (least := RIGHTS.get(route)) is None:
        raise Forbidden(f"no role has the right to {route}")
    if least != "anyone" and _RANKS[(caller := caller_of(request)).role] < _RANKS[least]:
        raise Forbidden(f"that takes the role {least}, and {caller.name} is a {caller.role}; ask an operator")


class _Withdrawn(Exception):
    """The token was revoked, or its user changed, while a reply was under way."""


def behind_tokens(api: ASGIApp, accounts: Accounts) -> ASGIApp:
    pages = load_pages()

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] in ("GET", "HEAD") and (page := pages.get(scope["path"])):
            return await page(scope, receive, send)
        if scope["path"].removeprefix(PREFIX) in _OPEN:
            return await api(scope, receive, send)
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        secret = given if scheme.lower() == b"bearer" else b""
        try:
            caller = scope[CALLER] = accounts.identify(secret)
        except RefabError as error:
            refusal = error_reply(error, 401 if isinstance(error, Refused) else None)
            refusal.headers["WWW-Authenticate"] = "Bearer"
            return await refusal(scope, receive, send)

        async def send_while_allowed(message: Message) -> None:
            try:
                if message.get("more_body") and accounts.identify(secret) != caller:
                    raise _Withdrawn
            except RefabError:
                raise _Withdrawn from None
            await send(message)

        try:
            await api(scope, receive, send_while_allowed)
        except* _Withdrawn:
            pass  # The connection is cut. A client that asks again is told why, or goes on with its new rights.

    return guarded
