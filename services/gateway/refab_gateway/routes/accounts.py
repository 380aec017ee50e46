"""Users and their tokens."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.api.accounts import Identity, Tokens, User, Users, WantedToken
from refab_common.contracts.base import Done
from refab_gateway.auth.callers import caller_of
from refab_gateway.backend import backend_of
from refab_gateway.http.io import parse, read_object, reply

router = APIRouter()


@router.get("/whoami")
async def whoami(request: Request) -> Response:
    caller = caller_of(request)
    return reply(Identity(user=caller.user, token=caller.token))


@router.get("/users")
async def users(request: Request) -> Response:
    return reply(Users(users=tuple(backend_of(request).accounts.users())))


@router.post("/users")
async def add_user(request: Request) -> Response:
    await backend_of(request).accounts.add_user(user := parse(User, await read_object(request)))
    return reply(user)


@router.post("/users/{name}")
async def change_user(request: Request, name: str) -> Response:
    """Changes the fields that are given."""
    accounts, changes = backend_of(request).accounts, await read_object(request)
    return reply(await accounts.change_user(name, lambda old: parse(User, dict(old) | changes | {"name": name})))


@router.post("/users/{name}/remove")
async def remove_user(request: Request, name: str) -> Response:
    await backend_of(request).accounts.remove_user(name)
    return reply(Done())


@router.get("/tokens")
async def tokens(request: Request, user: str = "") -> Response:
    return reply(Tokens(tokens=tuple(backend_of(request).accounts.tokens(caller_of(request), user or None))))


@router.post("/tokens")
async def create_token(request: Request) -> Response:
    wanted = parse(WantedToken, await read_object(request))
    return reply(await backend_of(request).accounts.create_token(caller_of(request), wanted))


@router.post("/tokens/{id}/revoke")
async def revoke_token(request: Request, id: str) -> Response:
    return reply(await backend_of(request).accounts.revoke_token(caller_of(request), id))
