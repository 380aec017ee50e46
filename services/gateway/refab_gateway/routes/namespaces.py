"""Namespaces, and the scheduling policy."""

from fastapi import APIRouter, Request, Response

from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.scheduler import GetPolicy, ListNamespaces, RemoveNamespace, SetNamespace
from refab_gateway.backend import backend_of
from refab_gateway.http.io import parse, read_object, reply

router = APIRouter()


@router.get("/namespaces")
async def namespaces(request: Request) -> Response:
    return reply(await backend_of(request).ask(ListNamespaces()))


@router.post("/namespaces/{name}")
async def set_namespace(request: Request, name: str) -> Response:
    """Changes the fields that are given. A null lifts a limit."""
    backend, changes = backend_of(request), await read_object(request)
    async with backend.changing_namespaces:
        known = (await backend.ask(ListNamespaces())).namespaces
        old = next((dict(namespace) for namespace in known if namespace.name == name), {})
        fields = {field: old.get(field) for field in Namespace.model_fields} | changes | {"name": name}
        given = {key: value for key, value in fields.items() if value is not None or key not in Namespace.model_fields}
        return reply(await backend.ask(SetNamespace(namespace=parse(Namespace, given))))


@router.post("/namespaces/{name}/remove")
async def remove_namespace(request: Request, name: str) -> Response:
    async with (backend := backend_of(request)).changing_namespaces:
        return reply(await backend.ask(RemoveNamespace(name=name)))


@router.get("/policy")
async def policy(request: Request) -> Response:
    return reply(await backend_of(request).ask(GetPolicy()))
