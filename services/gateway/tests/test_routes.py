"""What holds for every route, checked on the real application with no bus behind it."""

import asyncio
import json
import re
from unittest.mock import AsyncMock

import pytest
from starlette.routing import Match

from refab_common.contracts.api.accounts import User
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.scheduler import Changed
from refab_gateway.application import ROUTES, make_router
from refab_gateway.auth.callers import CALLER, Caller
from refab_gateway.http.openapi import make_document
from refab_gateway.http.routing import PREFIX, ApiRoute, RouteGroup
from refab_gateway.queries import job_changes
from refab_gateway.routes import workflows


class RecordingBackend:
    """Keeps the last request that a route sends to a service, and answers every one with `reply`."""

    files = None
    admission = None
    quotas = None

    def __init__(self, reply=None):
        self.reply = reply or {}
        self.file_ownership = AsyncMock()

    async def ask(self, request, service=None):
        self.asked = request
        return self.reply


def post(path, body, role="operator", content_type=None, backend=None, is_chunked=False):
    """Gives the status and the reply. With a `body` of None, the route must answer without reading one."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = [(b"transfer-encoding", b"chunked") if is_chunked else (b"content-length", b"%d" % len(data))]
    if content_type:
        headers.append((b"content-type", content_type))
    scope = {"type": "http", "method": "POST", "path": PREFIX + path, "query_string": b"service=monitor"}
    scope |= {"headers": headers, CALLER: Caller(User(name="ada", role=role))}
    sent = []

    async def receive():
        assert body is not None, "the body was read"
        return {"type": "http.request", "body": data}

    async def send(message):
        sent.append(message)

    asyncio.run(make_router(ROUTES, backend)(scope, receive, send))
    return sent[0]["status"], json.loads(sent[1]["body"])


def test_a_route_cannot_be_declared_without_a_role():
    with pytest.raises(TypeError, match="role"):
        RouteGroup("New").get("/new")
    with pytest.raises(TypeError, match="role"):
        ApiRoute("/new", print)
    assert all(isinstance(route, ApiRoute) for route in make_router(ROUTES, None).routes)


def test_only_two_routes_take_no_users_token():
    assert {route.label for route in ROUTES if route.role == "anyone"} == {"GET /healthz", "POST /join"}


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.label)
def test_a_route_has_a_summary_and_describes_its_reply(route):
    assert route.summary
    assert bool(route.response_model) != bool(route.media_types)


@pytest.mark.parametrize("declared", [ROUTES, ROUTES[::-1]], ids=["as declared", "reversed"])
def test_no_route_hides_another_in_whichever_order_they_are_declared(declared):
    matched_in_order = make_router(declared, None).routes
    for route in ROUTES:
        scope = {"type": "http", "method": route.label.split()[0], "path": re.sub(r"\{\w+\}", "1", route.path_format)}
        first = next(one for one in matched_in_order if one.matches(scope)[0] == Match.FULL)
        assert first.label == route.label


@pytest.mark.filterwarnings("ignore:The 'alias' attribute")
def test_an_endpoint_that_was_renamed_keeps_its_released_operation_id():
    renamed = {"GET /healthz", "GET /metrics", "POST /job-files", "GET /jobs/{id}/files/{digest}"}
    paths = make_document([route for route in ROUTES if route.label in renamed])["paths"]

    assert paths["/healthz"]["get"]["operationId"] == "_health_healthz_get"
    assert paths["/metrics"]["get"]["operationId"] == "_metrics_metrics_get"
    assert paths["/api/v1/job-files"]["post"]["operationId"] == "upload_api_v1_job_files_post"
    download = paths["/api/v1/jobs/{id}/files/{digest}"]["get"]
    assert download["operationId"] == "fetch_api_v1_jobs__id__files__digest__get"


def test_the_role_is_checked_before_the_body_is_read():
    status, reply = post("/jobs", None, role="viewer")

    assert status == 403
    assert reply["error"]["message"] == "that takes the role user, and ada is a viewer; ask an operator"


@pytest.mark.parametrize("content_type", [None, b"application/json", b"application/x-www-form-urlencoded"])
def test_a_body_is_json_whatever_its_content_type(content_type):
    backend = RecordingBackend()

    reply = post("/set-aside", {"input": "a/1", "action": "retry"}, content_type=content_type, backend=backend)

    assert reply == (200, {})
    assert backend.asked.input == "a/1"


@pytest.mark.parametrize("body", [b"not JSON", b"null", [], {"key": ""}, {"reason": "the disk was full"}])
def test_a_rescue_ignores_the_body_that_a_cancel_refuses(monkeypatch, body):
    monkeypatch.setattr(job_changes, "rescue_jobs", AsyncMock(return_value={"id": "1", "jobs": 2}))

    assert post("/jobs/1/rescue", body, backend=RecordingBackend()) == (200, {"id": "1", "jobs": 2})
    assert post("/jobs/1/cancel", body)[0] == 400


@pytest.mark.parametrize(
    ("path", "body"), [("/workflows", {"id": "1", "name": "w", "nodes": 1}), ("/workflows/1/rescue", {"key": "k"})]
)
def test_a_draft_may_be_named_with_a_number(monkeypatch, path, body):
    monkeypatch.setattr(workflows, "get_job", AsyncMock())
    backend = RecordingBackend(Changed(id="1", jobs=1))

    assert post(path, body | {"draft": 7}, backend=backend)[0] == 200
    assert backend.asked.draft == "ada/7"


@pytest.mark.parametrize("key", [None, "", 0, False])
def test_a_submission_with_an_empty_key_gets_a_random_one(key):
    backend = RecordingBackend({"id": "1", "jobs": 1})

    assert post("/jobs", {"spec": {"command": ["true"], "folder": "/"}, "key": key}, backend=backend)[0] == 200
    assert len(backend.asked.key) == 32


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/set-aside", {"action": "retry"}, 400, "input: is missing; add it"),
        ("/jobs/wait", {"jobs": ["1"], "job": 1}, 400, "'job' is not a known key; remove it or check its spelling"),
        ("/jobs", {"spec": {"command": ["true"]}}, 400, "spec.folder: is missing; add it"),
        ("/jobs", {"unix_user": "root"}, 400, "a job's unix_user comes from the token; leave it out"),
        ("/jobs/x/hold", {}, 400, "'x' is not a job id; ids look like 42, or 42.7 for a job of an array"),
        ("/jobs/1/burn", {}, 404, "'burn' is not an action; use cancel, hold, release, rescue, requeue or signal"),
        ("/images/a/burn", {}, 400, "action: must be 'remove' or 'resume', not 'burn'"),
    ],
)
def test_bad_input_is_described_in_our_words(path, body, status, message):
    given, reply = post(path, body)

    assert (given, reply["error"]["message"]) == (status, message)


def test_a_change_of_a_namespace_sends_the_scheduler_only_what_was_given():
    backend = RecordingBackend(Namespace(name="optics"))
    assert post("/namespaces/optics", {"max_cpus": 4, "max_jobs": None}, backend=backend)[0] == 200
    assert (backend.asked.namespace.max_cpus, backend.asked.fields) == (4, ("max_cpus", "max_jobs"))


@pytest.mark.parametrize(("body", "stop"), [({"stop": True}, True), (b"", False)])
def test_an_optional_body_that_is_sent_in_chunks_is_not_dropped(body, stop):
    backend = RecordingBackend({"id": "1", "jobs": 1})
    assert post("/jobs/1/hold", body, backend=backend, is_chunked=True)[0] == 200
    assert backend.asked.stop == stop
