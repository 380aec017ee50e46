"""The OpenAPI document. Routes validate their input themselves, so a table says which models they take and give."""

from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

from fastapi import FastAPI
from pydantic import Field, create_model
from pydantic.json_schema import models_json_schema

from refab_common.contracts import pools, workflows
from refab_common.contracts.api import accounts, hosts, replies
from refab_common.contracts.api.pools import NewPool
from refab_common.contracts.api.watching import EventTypes, Overview
from refab_common.contracts.base import Done, Model, Reason
from refab_common.contracts.health import Health
from refab_common.contracts.image_builds import ImageBuildStatus, UploadedImageBuild
from refab_common.contracts.jobs import Job, JobSpec
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests import accelerator, inventory, monitor, runtime, scheduler, worker
from refab_common.contracts.resources import Image
from refab_common.contracts.transfers import FindMissingFiles
from refab_common.contracts.usage import Profile, Series
from refab_common.contracts.watching import SearchJobs
from refab_gateway.auth.roles import RIGHTS
from refab_gateway.events.reader import EventQuery
from refab_gateway.http.io import BYTES, JSON_LINES
from refab_gateway.queries.logs import LogQuery
from refab_gateway.queries.metrics import MetricsQuery

Content = type[Model] | str
"""JSON of a model, or else a media type."""


class Route(NamedTuple):
    summary: str
    gives: Content
    takes: Content | None = None
    """The query of a GET, or the body of a POST."""
    may_give: Content | None = None
    """If the query asks for it."""
    actions: tuple[str, ...] = ()


class Failure(Model):
    error: Reason


def _given(kind: type[Model], without: str, **changed: Any) -> type[Model]:
    """What a caller gives of a message. The gateway fills in the rest, from the path and the token."""
    kept = {name: (field.annotation, field) for name, field in kind.model_fields.items() if name not in without.split()}
    fields: dict[str, Any] = kept | changed
    return create_model(f"{kind.__name__}Input", __base__=Model, **fields)


_ENVIRONMENT = (dict[str, str] | None, None)
_SPEC = _given(JobSpec, "", image=(str | replies.OwnFile | None, None))
_NAMESPACE = (str | None, Field(None, description="By default, the first of the user's."))
_SUBMISSION = _given(
    scheduler.SubmitJob,
    "owner unix_user ended",
    spec=_SPEC,
    environment=_ENVIRONMENT,
    namespace=_NAMESPACE,
    key=(str | None, None),
)
_DRAFT = _given(
    workflows.AddNodes, "draft links", part=(int, Field(0, ge=0)), nodes=list[workflows.Node], environment=_ENVIRONMENT
)

ROUTES = {
    "Jobs": {
        "POST /jobs": Route("Submit a job or an array", scheduler.Submitted, _SUBMISSION),
        "GET /jobs": Route("List jobs, the oldest first", scheduler.JobPage, _given(scheduler.ListJobs, "among")),
        "GET /search": Route("Search for jobs, the newest first", scheduler.JobPage, SearchJobs),
        "POST /jobs/wait": Route("Wait until jobs have ended or are held", scheduler.Progress, scheduler.AwaitJobs),
        "GET /jobs/{id}": Route("One job, array or workflow", Job),
        "GET /jobs/{id}/why": Route("Why it waits, is held or failed", scheduler.Explanation),
        "GET /jobs/{id}/waited": Route("The causes of its wait, timed", replies.Wait),
        "GET /jobs/{id}/story": Route("Its events, in words", JSON_LINES, _given(EventQuery, "job type told")),
        "GET /jobs/{id}/logs": Route("Its output", BYTES, LogQuery, may_give=JSON_LINES),
        "GET /jobs/{id}/usage": Route(
            "An attempt's memory and CPU time", Series, _given(monitor.GetSeries, "job", attempt=(int | None, None))
        ),
        "POST /jobs/{id}/{action}": Route(
            "Change it. With a key, that is safe to repeat",
            scheduler.Changed,
            _given(scheduler.ChangeJob, "job action user"),
            actions=("cancel", "hold", "release", "rescue"),
        ),
        "GET /jobs/{id}/terminal": Route("Read its terminal", worker.TerminalChunk, _given(worker.ReadTerminal, "job")),
        "POST /jobs/{id}/terminal": Route("Type on its terminal", Done, _given(worker.WriteTerminal, "job")),
        "GET /usage": Route(
            "What jobs of one name use", Profile, _given(monitor.GetProfile, "", owner=(str | None, None))
        ),
    },
    "Workflows": {
        "POST /ids": Route(
            "Reserve an id", scheduler.Reserved, _given(scheduler.ReserveId, "owner claim", namespace=_NAMESPACE)
        ),
        "POST /drafts/{draft}": Route("Add nodes to a draft", Done, _DRAFT),
        "POST /workflows": Route(
            "Start a draft",
            scheduler.Changed,
            _given(workflows.StartWorkflow, "owner unix_user", environment=_ENVIRONMENT, namespace=_NAMESPACE),
        ),
        "GET /workflows": Route("List workflows", workflows.Workflows, workflows.ListWorkflows),
        "GET /workflows/{id}/graph": Route("Its nodes and edges", workflows.Graph, _given(workflows.GetGraph, "id")),
        "POST /workflows/{id}/rescue": Route(
            "Run what failed or never ran", scheduler.Changed, _given(workflows.RescueWorkflow, "id namespaces")
        ),
    },
    "Cluster": {
        "GET /status": Route("Workers, and jobs by state", replies.Status),
        "GET /overview": Route("The cluster at a glance", Overview),
        "GET /health": Route("What `refab doctor` judges: the parts, the bus and its streams", Health),
        "GET /nodes": Route("List nodes", replies.Nodes),
        "POST /nodes/{name}": Route(
            "Change taints and labels", inventory.NodeView, _given(inventory.ChangeNode, "node")
        ),
        "GET /namespaces": Route("List namespaces", scheduler.Namespaces),
        "POST /namespaces/{name}": Route("Make or change a namespace", Namespace, _given(Namespace, "name")),
        "POST /namespaces/{name}/remove": Route("Remove a namespace", Done),
        "GET /policy": Route("The scheduler's plugins", scheduler.PolicyView),
    },
    "Pools": {
        "GET /pools": Route("List pools", pools.Pools),
        "POST /pools": Route("Add a pool", pools.PoolView, NewPool),
        "POST /pools/{name}/{action}": Route(
            "Change a pool", pools.PoolView, actions=("resume", "remove", "remove-now")
        ),
        "POST /join-tokens": Route("Make a join token", hosts.JoinToken, hosts.TokenWish),
        "POST /join": Route("Exchange a join token, the bearer token, for a credential", hosts.Joined, hosts.Joining),
        "POST /nodes/{name}/remove": Route("Cut a node off the bus, and forget it", Done),
        "GET /observers": Route("List the bus's observers", hosts.Observers),
        "POST /observers": Route("Make a credential that follows the events", hosts.AddedObserver, hosts.NewObserver),
        "POST /observers/{name}/remove": Route("Cut an observer off the bus", Done),
    },
    "Devices": {
        "GET /devices": Route("List devices and their regions", replies.Devices),
        "POST /regions": Route("Pin, drain or program", accelerator.Regions, _given(accelerator.ChangeRegions, "user")),
        "GET /images": Route("List images", accelerator.Images),
        "POST /images": Route("Add an image", Image, _given(Image, "owner", build=(UploadedImageBuild | None, None))),
        "POST /images/{name}/build": Route("Build an image from its sources", ImageBuildStatus),
        "POST /images/{name}/{action}": Route("Change an image", Done, actions=("remove", "resume")),
    },
    "Files": {
        "POST /files": Route("Store an image's file", replies.StoredFile, BYTES),
        "GET /files/{digest}": Route("Download a stored file", BYTES),
        "GET /jobs/{id}/files/{digest}": Route("Download a job's stored output, checkpoint or their listing", BYTES),
        "POST /job-files": Route("Store a job's input", replies.StoredFile, BYTES),
        "POST /job-files/missing": Route("Which files the store lacks", accelerator.Files, FindMissingFiles),
    },
    "Events": {
        "GET /events": Route("CloudEvents, in order", JSON_LINES, EventQuery),
        "GET /event-types": Route("The types of event", EventTypes),
        "GET /set-aside": Route("Events that a service could not apply", replies.SetAside),
        "POST /set-aside": Route("Retry or discard one", Done, runtime.ResolveSetAside),
    },
    "Accounts": {
        "GET /whoami": Route("The token's user", accounts.Identity),
        "GET /users": Route("List users", accounts.Users),
        "POST /users": Route("Add a user", accounts.User, accounts.User),
        "POST /users/{name}": Route("Change the fields that are given", accounts.User, _given(accounts.User, "name")),
        "POST /users/{name}/remove": Route("Remove a user, and their tokens", Done),
        "GET /tokens": Route("List your tokens or, for an operator, everybody's", accounts.Tokens),
        "POST /tokens": Route("Make a token", accounts.NewToken, accounts.WantedToken),
        "POST /tokens/{id}/revoke": Route("Revoke a token", accounts.Token),
    },
    "Gateway": {
        "GET /healthz": Route("Whether it runs; needs no token", "application/json"),
        "GET /metrics": Route("Prometheus metrics of every service", "text/plain", MetricsQuery),
        "GET /openapi.json": Route("This document", "application/json"),
    },
}


@cache
def document(api: FastAPI) -> dict[str, Any]:
    """The paths are those that the application has, so a route that the table lacks still shows."""
    table = {key: (tag, route) for tag, routes in ROUTES.items() for key, route in routes.items()}
    contents = [Failure, *(kind for _, route in table.values() for kind in (route.gives, route.takes))]
    models: list[type[Model]] = [kind for kind in contents if isinstance(kind, type)]
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in models], ref_template="#/components/schemas/{model}"
    )

    def content(kind: Content) -> dict[str, Any]:
        return {kind: {}} if isinstance(kind, str) else {"application/json": {"schema": references[kind, "validation"]}}

    def describe(method: str, key: str, found: dict[str, Any]) -> dict[str, Any]:
        tag, (summary, gives, takes, may_give, actions) = table.get(
            key, ("Other", Route(found["summary"], "application/json"))
        )
        operation = {
            "tags": [tag],
            "summary": summary,
            "operationId": found["operationId"],
            "x-role": RIGHTS.get(key),
            "parameters": [
                one | {"schema": {"type": "string", "enum": list(actions)}} if one["name"] == "action" else one
                for one in found.get("parameters", ())
            ],
            "responses": {
                "200": {"description": "Done", "content": content(gives) | content(may_give or gives)},
                "default": {"description": "Refused, or failed", "content": content(Failure)},
            },
        }
        if method == "get" and isinstance(takes, type):
            query = schemas["$defs"][references[takes, "validation"]["$ref"].rpartition("/")[2]]
            operation["parameters"] += [
                {"name": name, "in": "query", "required": name in query.get("required", ()), "schema": schema}
                for name, schema in query["properties"].items()
            ]
        elif takes:
            operation["requestBody"] = {"required": not actions, "content": content(takes)}
        return operation | ({"security": []} if key == "GET /healthz" else {})

    operations = {
        f"{method.upper()} {path.removeprefix('/api/v1')}": (path, method, found)
        for path, methods in api.openapi()["paths"].items()
        for method, found in methods.items()
    }
    paths: dict[str, dict[str, Any]] = {}
    for key in filter(operations.__contains__, table | operations):
        path, method, found = operations[key]
        paths.setdefault(path, {})[method] = describe(method, key, found)
    about = "Send your token as a bearer token. This reference is made from /api/v1/openapi.json."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Refab", "version": version("refab"), "description": about},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
