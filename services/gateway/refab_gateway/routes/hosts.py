"""The doors through which hosts and observers get their bus credentials, and lose them."""

import hashlib
import time
from urllib.parse import urlsplit

from fastapi import APIRouter, Request, Response

from refab_common.bus.credentials import Credential, has_signed
from refab_common.bus.join_tokens import JoinTokenClaims, signing_secret
from refab_common.bus.permissions import Role
from refab_common.contracts.api.hosts import (
    AddedObserver,
    Joined,
    Joining,
    JoinToken,
    NewObserver,
    Observer,
    Observers,
    TokenWish,
)
from refab_common.contracts.base import Done
from refab_common.contracts.pools import AdmitWorker
from refab_common.contracts.requests.inventory import GetNode, RemoveNode
from refab_common.errors import BadInput, NotFound, Refused
from refab_gateway.auth.hosts import Holder, name_is_taken
from refab_gateway.backend import Backend, backend_of
from refab_gateway.http.io import error_reply, parse, read_object, reply

PILOTS_GRACE = 3600.0
"""How long a pilot's credential would outlast its wall time, should its end go unnoticed."""

router = APIRouter()


@router.post("/join-tokens")
async def make_join_token(request: Request) -> Response:
    backend, wish = backend_of(request), parse(TokenWish, await read_object(request))
    backend.hosts.issuer  # noqa: B018 - It refuses now what could only fail on the host.
    token_claims = JoinTokenClaims(int(time.time() + wish.valid_for), hosts=wish.hosts, submit_side=wish.submit_side)
    return reply(
        JoinToken(token=token_claims.token(signing_secret(backend.runtime)), expires_at=token_claims.expires_at)
    )


@router.post("/join")
async def join(request: Request) -> Response:
    backend, token = backend_of(request), request.headers.get("authorization", "").partition(" ")[2]
    try:
        token_claims = JoinTokenClaims.read(token, signing_secret(backend.runtime), time.time())
    except Refused as refusal:
        return error_reply(refusal, 401)
    joining = parse(Joining, await read_object(request))
    if not has_signed(joining.public_key, token.encode(), bytes.fromhex(joining.proof)):
        raise BadInput("the proof is not the join token's signature by that key")
    node, admission, lasting = joining.node, None, None
    if token_claims.pilot:
        key = hashlib.sha256(joining.public_key.encode()).hexdigest()[:32]
        admission = await backend.ask(AdmitWorker(pilot=token_claims.pilot, key=key))
        node, lasting = admission.node, admission.walltime + PILOTS_GRACE
    elif not backend.hosts.holds(f"worker:{node}") and await _is_in_inventory(backend, node):
        raise name_is_taken(node)
    role: Role = "submit-side" if token_claims.submit_side else "worker"
    jwt, _ = await backend.hosts.enrol(role, node, joining.public_key, lasting, token_claims)
    return reply(Joined(bus_urls=_bus_urls(backend, joining.host), jwt=jwt, admission=admission))


@router.post("/nodes/{name:path}/remove")
async def remove_node(request: Request, name: str) -> Response:
    backend = backend_of(request)
    if not backend.hosts.holds(f"worker:{name}") and not await _is_in_inventory(backend, name):
        raise NotFound(f"there is no node {name}; `refab nodes` lists them")
    await backend.hosts.revoke([f"worker:{name}"])  # First, or its worker could report again.
    return reply(await backend.ask(RemoveNode(node=name)))


@router.get("/observers")
async def observers(request: Request) -> Response:
    holders = sorted(backend_of(request).hosts.holders().items())
    found = (_observer(who.partition(":")[2], holder) for who, holder in holders if who.startswith("observer:"))
    return reply(Observers(observers=tuple(found)))


@router.post("/observers")
async def add_observer(request: Request) -> Response:
    backend, new = backend_of(request), parse(NewObserver, await read_object(request))
    key = backend.hosts.issuer.key("U", f"observer {new.name} {new.key}")
    jwt, holder = await backend.hosts.enrol("observer", new.name, key.public, new.valid_for)
    given = {"bus_urls": _bus_urls(backend, new.host), "credential": Credential(jwt, key).text}
    return reply(AddedObserver.model_validate(dict(_observer(new.name, holder)) | given))


@router.post("/observers/{name:path}/remove")
async def remove_observer(request: Request, name: str) -> Response:
    hosts = backend_of(request).hosts
    if not hosts.holds(f"observer:{name}"):
        raise NotFound(f"there is no observer {name}; `refab observers list` shows them")
    await hosts.revoke([f"observer:{name}"])
    return reply(Done())


def _observer(name: str, holder: Holder) -> Observer:
    return Observer(name=name, created_at=holder.issued_at, expires_at=holder.expires_at)


async def _is_in_inventory(backend: Backend, node: str) -> bool:
    try:
        return bool(await backend.ask(GetNode(node=node)))
    except NotFound:
        return False


def _bus_urls(backend: Backend, host: str) -> tuple[str, ...]:
    """The gateway's own address of the bus may mean something else on the caller's machine, so it is never given."""
    servers, host = [urlsplit(url) for url in backend.runtime.nats_urls], f"[{host}]" if ":" in host else host
    addresses = backend.bus_addresses or dict.fromkeys(f"{host}:{server.port or 4222}" for server in servers)
    return tuple(f"{servers[0].scheme}://{address}" for address in addresses)
