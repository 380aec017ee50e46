"""The routes for namespaces, the scheduling policy, and the names that Slurm's users see."""

from contextlib import suppress

from pydantic import Field, field_validator

from refab_common.contracts.api.slurm_site import SlurmSite
from refab_common.contracts.api.storage import FreedStorage, NamespaceStorage
from refab_common.contracts.base import Done, Duration
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.scheduler import (
    ChangeNamespace,
    GetPolicy,
    ListNamespaces,
    Namespaces,
    PolicyView,
    RemoveNamespace,
)
from refab_common.errors import DatabaseAway, NotFound, Unreachable
from refab_common.validation import checked
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.routing import RouteGroup
from refab_gateway.job_file_cleanup import free_job_files
from refab_gateway.queries.storage_limits import copy_storage_limits
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, NameInPath

group = RouteGroup("Cluster")


@group.get("/namespaces", role="viewer")
async def namespaces(backend: CurrentBackend) -> Namespaces:
    """List namespaces."""
    views = (await backend.ask(ListNamespaces())).namespaces
    with suppress(DatabaseAway):
        stored = await backend.quotas.totals()
        views = tuple(view.model_copy(update={"stored_bytes": stored.get(view.name, 0)}) for view in views)
    return Namespaces(namespaces=views)


@fields_of(Namespace, without=("name",))
class NamespaceInput(RouteInput):
    """The limits to change."""

    @field_validator("require", mode="before", check_fields=False)
    @classmethod
    def _null_is_empty(cls, selectors: object) -> object:
        return () if selectors is None else selectors


@group.post("/namespaces/{name}", role="operator")
async def set_namespace(name: NameInPath, body: NamespaceInput, backend: CurrentBackend) -> Namespace:
    """Make a namespace, or change its limits.

    Null lifts a limit, and the limits that are left out stay as they are.
    """
    changes = {field: value for field, value in body if field in body.model_fields_set}
    wanted = checked(Namespace, **changes, name=name)
    namespace = await backend.ask(ChangeNamespace(namespace=wanted, fields=tuple(changes)))
    if "max_stored_bytes" in changes:
        await copy_storage_limits(backend)
    return namespace


@group.post("/namespaces/{name}/remove", role="operator")
async def remove_namespace(name: NameInPath, backend: CurrentBackend) -> Done:
    """Remove a namespace."""
    done = await backend.ask(RemoveNamespace(name=name))
    with suppress(Unreachable):  # The background task then does it. A repeated removal would be refused.
        await copy_storage_limits(backend)
    return done


@group.get("/namespaces/{name}/storage", role="viewer")
async def namespace_storage(name: NameInPath, backend: CurrentBackend, caller: CurrentCaller) -> NamespaceStorage:
    """Show what one of your namespaces keeps in the file store, by user and kind of file."""
    await _check_own_namespace(backend, caller, name)
    return await backend.quotas.describe(name)


class FreeStorageInput(RouteInput):
    """Which files to remove."""

    older_than: Duration = Field(default=3600, ge=0, le=10**9)
    """For how many seconds a file must have been unused. A newer one may be the input of a job that is on its way."""


@group.post("/namespaces/{name}/free", role="user", refuses_job_tokens=True)
async def free_storage(
    name: NameInPath, body: FreeStorageInput, backend: CurrentBackend, caller: CurrentCaller
) -> FreedStorage:
    """Remove your stored job files that no unfinished job needs.

    An operator removes those of all the namespace's users, and also stops its stored environments from counting. The
    outputs that are removed can no longer be fetched.
    """
    await _check_own_namespace(backend, caller, name)
    return await free_job_files(backend, name, None if caller.is_operator else caller.name, body.older_than)


async def _check_own_namespace(backend: Backend, caller: Caller, name: str) -> None:
    """A namespace that has been removed still counts as one for as long as it has files."""
    caller.check_may_submit(name)
    known = [namespace.name for namespace in (await backend.ask(ListNamespaces())).namespaces]
    if name not in known and not (await backend.quotas.totals()).get(name):
        raise NotFound(f"there is no namespace {name!r}; `refab namespaces list` shows those that there are")


@group.get("/slurm-site", role="viewer")
async def slurm_site(backend: CurrentBackend) -> SlurmSite:
    """List the partitions, accounts and QOS that the operator has set for batch scripts."""
    return backend.slurm.site


@group.get("/policy", role="viewer")
async def policy(backend: CurrentBackend) -> PolicyView:
    """List the scheduler's plugins, with their weights and options."""
    return await backend.ask(GetPolicy())
