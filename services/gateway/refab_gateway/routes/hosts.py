"""The routes that give workers' hosts and observers their credentials for the bus, and revoke them."""

import hashlib
import time
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Query, Request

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
    WorkerCredentials,
)
from refab_common.contracts.base import Done
from refab_common.contracts.pools import AdmitWorker
from refab_common.contracts.requests.inventory import GetNode, RemoveNode
from refab_common.errors import BadInput, NotFound, Refused
from refab_gateway.auth.hosts import name_is_taken
from refab_gateway.backend import Backend
from refab_gateway.http.io import Unauthenticated
from refab_gateway.http.routing import RouteGroup
from refab_gateway.queries.worker_credentials import list_worker_credentials
from refab_gateway.routes.cluster import tell_scheduler_of_change
from refab_gateway.routes.parameters import CurrentBackend, NameInPath
from refab_gateway.storage.bus_keys import Enrolment

PILOT_GRACE_SECONDS = 3600.0
"""A pilot's credential is revoked when the pilot ends. If that is missed, it expires this long after the wall time."""

group = RouteGroup("Pools")


@group.post("/join-tokens", role="operator")
async def make_join_token(wanted: TokenWish, backend: CurrentBackend) -> JoinToken:
    """Make a join token, with which a new host gets its credential."""
    backend.hosts.issuer  # noqa: B018 - This raises if no credential can be issued, which makes a token useless.
    expires_at = int(time.time() + wanted.valid_for)
    claims = JoinTokenClaims(expires_at, hosts=wanted.hosts, submit_side=wanted.submit_side)
    return JoinToken(token=claims.token(signing_secret(backend.runtime)), expires_at=expires_at)


async def _read_join_token(request: Request) -> tuple[str, JoinTokenClaims]:
    token = request.headers.get("authorization", "").partition(" ")[2]
    try:
        return token, JoinTokenClaims.read(token, signing_secret(request.app.state.backend.runtime), time.time())
    except Refused as refusal:
        raise Unauthenticated(refusal) from None


@group.post("/join", role="anyone", authenticate=_read_join_token)
async def join(
    joining: Joining,
    request: Request,
    backend: CurrentBackend,
    restricted: Annotated[
        bool, Query(description="Asks for a credential that reads only its own node's events.")
    ] = False,
) -> Joined:
    """Exchange a join token for a worker's credential.

    Send the join token as the bearer token. With `restricted=true` in the query string, the credential reads only the
    events of its own node. Workers of earlier releases do not ask for that, and could not use it.
    """
    token, claims = await _read_join_token(request)
    if not has_signed(joining.public_key, token.encode(), bytes.fromhex(joining.proof)):
        raise BadInput("the proof is not the join token's signature by that key")
    node = joining.node
    # For a pilot's worker, the provisioner's *admission* gives the node's name and for how long it may run.
    admission = valid_for = None
    if claims.pilot:
        key = hashlib.sha256(joining.public_key.encode()).hexdigest()[:32]
        admission = await backend.ask(AdmitWorker(pilot=claims.pilot, key=key))
        node = admission.node
        valid_for = admission.walltime + PILOT_GRACE_SECONDS
    elif not await backend.hosts.is_enrolled("worker", node) and await _is_in_inventory(backend, node):
        raise name_is_taken(node)
    role: Role = "submit-side" if claims.submit_side else "worker"
    jwt, _ = await backend.hosts.enrol(role, node, joining.public_key, valid_for, claims, restricted)
    return Joined(bus_urls=_bus_urls(backend, joining.host), jwt=jwt, admission=admission)


@group.post("/nodes/{name:path}/remove", role="operator")
async def remove_node(name: NameInPath, backend: CurrentBackend) -> Done:
    """Cut a node off the bus, and forget it."""
    if not await backend.hosts.is_enrolled("worker", name) and not await _is_in_inventory(backend, name):
        raise NotFound(f"there is no node {name}; `refab nodes` lists them")
    await backend.hosts.revoke("worker", name)  # This comes first, or the worker could register the node again.
    done = await backend.ask(RemoveNode(node=name))
    await tell_scheduler_of_change(backend, name)
    return done


@group.get("/worker-credentials", role="operator")
async def worker_credentials(backend: CurrentBackend) -> WorkerCredentials:
    """List the workers, and whether each one's credential is restricted to its own node's events."""
    return WorkerCredentials(workers=tuple(await list_worker_credentials(backend)))


@group.get("/observers", role="operator")
async def observers(backend: CurrentBackend) -> Observers:
    """List the bus's observers."""
    return Observers(observers=tuple(map(_observer, await backend.hosts.observers())))


@group.post("/observers", role="operator")
async def add_observer(new: NewObserver, backend: CurrentBackend) -> AddedObserver:
    """Make a credential with which a program follows the events on the bus."""
    # "U" is NATS's prefix for a user's key. The key is derived from the request, so a repeat gets the same one.
    key = backend.hosts.issuer.key("U", f"observer {new.name} {new.key}")
    jwt, enrolment = await backend.hosts.enrol("observer", new.name, key.public, new.valid_for)
    observer = _observer(enrolment)
    return AddedObserver(**dict(observer), bus_urls=_bus_urls(backend, new.host), credential=Credential(jwt, key).text)


@group.post("/observers/{name:path}/remove", role="operator")
async def remove_observer(name: NameInPath, backend: CurrentBackend) -> Done:
    """Cut an observer off the bus."""
    if not await backend.hosts.is_enrolled("observer", name):
        raise NotFound(f"there is no observer {name}; `refab observers list` shows them")
    await backend.hosts.revoke("observer", name)
    return Done()


def _observer(enrolment: Enrolment) -> Observer:
    return Observer(name=enrolment.name, created_at=enrolment.issued_at, expires_at=enrolment.expires_at)


async def _is_in_inventory(backend: Backend, node: str) -> bool:
    try:
        return bool(await backend.ask(GetNode(node=node)))
    except NotFound:
        return False


def _bus_urls(backend: Backend, host: str) -> tuple[str, ...]:
    """Where the caller finds the bus: at the configured addresses, or else on the `host` where it found the gateway.

    The address that the gateway itself uses, such as 127.0.0.1, may mean something else on the caller's machine.
    """
    servers = [urlsplit(url) for url in backend.runtime.nats_urls]
    if ":" in host:
        host = f"[{host}]"
    addresses = backend.bus_addresses or dict.fromkeys(f"{host}:{server.port or 4222}" for server in servers)
    return tuple(f"{servers[0].scheme}://{address}" for address in addresses)
