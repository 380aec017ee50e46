"""The gateway and the client on a real bus. The test plays the services, so that it can make them misbehave."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import IncompleteRead
from pathlib import Path

import pytest

from refab import BadInput, Client, ImageConfig, NotFound, OutputLost, Refused, Unreachable
from refab_common import compat
from refab_common.bus.wire import Numbering
from refab_common.contracts import events
from refab_common.contracts.base import Event, Reason
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.gateway import FileChunk
from refab_common.contracts.requests.worker import TerminalChunk, WriteTerminal
from refab_common.contracts.resources import Image
from refab_common.job_environment.process_settings import own_process_settings
from refab_common.storage.outbox import Packet
from refab_common.subjects import USAGE
from refab_gateway import app
from refab_ops.local_cluster.ports import free_port
from support.gateway import TOKEN, GatewayHarness, running_gateway
from support.hardware.xclbin import PLATFORM, build_xclbin
from support.waiting import wait_until


def pack(source: Numbering, event: Event) -> Packet:
    return source.pack(1e9, [(event, "")])[0]


def is_stored(harness: GatewayHarness, digest: str) -> bool:
    """In one read, since a download is cut off if the file goes meanwhile."""
    try:
        harness.read_file(digest)
    except NotFound:
        return False
    return True


@pytest.fixture(scope="module")
def harness(tmp_path_factory: pytest.TempPathFactory) -> Iterator[GatewayHarness]:
    with running_gateway(tmp_path_factory) as harness:
        yield harness


@pytest.fixture
def _sweeps_end(harness: GatewayHarness) -> Iterator[None]:
    """The gateway keeps its short interval, and would remove a later test's upload before a job could name it."""
    yield
    harness.while_finding_unused = set.clear


@pytest.mark.parametrize("token", ["", "wrong", TOKEN + "x"])
@pytest.mark.parametrize("path", ["/api/v1/jobs", "/api/v1/events", "/api/v1/nothing"])
def test_every_route_needs_the_token(harness: GatewayHarness, token: str, path: str) -> None:
    status, body = harness.http("GET", path, token=token)
    assert (status, json.loads(body)["error"]["code"]) == (401, "refused")


SPEC = {"command": ["true"], "folder": "/"}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("POST", "/jobs", b"{", 400, "not JSON"),
        ("POST", "/jobs", [], 400, "JSON object"),
        ("POST", "/jobs", {"spec": SPEC | {"cpus": -1}}, 400, "spec.cpus"),
        ("POST", "/jobs", {"spec": SPEC | {"command": ["\ud800"]}}, 400, "spec.command"),
        ("POST", "/jobs", {"spec": SPEC, "env": {}}, 400, "'env' is not a known key"),
        ("POST", "/jobs", {"spec": SPEC, "owner": "eve"}, 400, "comes from the token"),
        ("POST", "/jobs", {"spec": SPEC, "namespace": "a b"}, 400, "namespace: 'a b' is not a name"),
        ("POST", "/jobs", {"spec": SPEC | {"require": ["a>b"]}}, 400, "not a selector"),
        ("POST", "/nodes/n1", {"taint": ["old:never"]}, 400, "'no-schedule'"),
        ("POST", "/nodes/n1", {"label": {}}, 400, "'label' is not a known key"),
        ("POST", "/jobs", {"spec": SPEC, "environment": {"A=B": ""}}, 400, "cannot name a variable"),
        ("POST", "/jobs", {"spec": SPEC, "environment": {"A": "\0"}}, 400, "without a NUL"),
        ("POST", "/jobs/wait", {"jobs": []}, 400, "must not be empty"),
        ("POST", "/jobs/wait", {"jobs": ["\ud800"]}, 400, "'\\ud800' is not a job id"),
        ("GET", f"/jobs?since={10**25}", None, 400, "out of range"),
        ("GET", "/jobs?state=asleep", None, 400, "state"),
        ("GET", "/jobs/x", None, 400, "not a job id"),
        ("GET", "/jobs/99/logs", None, 404, "no job 99"),
        ("GET", "/events?type=job-begun", None, 400, "job-started"),
        ("GET", "/files/abc", None, 400, "digest"),
        ("GET", f"/files/{'0' * 64}", None, 404, "no file"),
        ("GET", "/set-aside?service=a.b", None, 400, "not a service"),
        ("POST", "/images", {"name": "a", "type": "t", "functions": {"f": 1}, "file": "0" * 64}, 409, "upload it"),
        ("POST", "/images", {"name": "a", "type": "t", "functions": {}, "owner": "ada"}, 400, "has no owner"),
        ("POST", "/images/a/burn", None, 400, "'remove' or 'resume'"),
        ("POST", "/regions", {"node": "n1", "device": "fpga0", "action": "program"}, 400, "takes an image"),
        ("POST", "/jobs", {"spec": SPEC | {"image": 7}}, 400, "spec.image"),
        ("POST", "/jobs", {"spec": SPEC | {"image": {"file": "0" * 64}}}, 404, "upload it"),
        ("POST", "/jobs", {"spec": SPEC | {"image": {"file": "0" * 64, "owner": "eve"}}}, 400, "'owner' is not"),
        ("GET", "/nothing", None, 404, "no route"),
        ("DELETE", "/jobs", None, 405, "no route"),
        ("GET", "/status", None, 503, "does not answer"),
    ],
)
def test_errors_name_their_cause(
    harness: GatewayHarness, method: str, path: str, body: object, status: int, message: str
) -> None:
    given, answer = harness.http(method, f"/api/v1{path}", body)
    assert given == status
    assert message in json.loads(answer)["error"]["message"]


def test_client_raises_the_error_that_the_gateway_names(harness: GatewayHarness) -> None:
    with pytest.raises(NotFound):
        harness.client.job("99")
    with pytest.raises(BadInput, match="without a NUL"):
        harness.client.submit(["true"], env={"A": "\0"})
    with pytest.raises(Refused, match="REFAB_TOKEN"):
        Client(harness.client.url, "wrong").status()


def test_environment_goes_to_the_store_and_only_its_digest_to_the_bus(harness: GatewayHarness) -> None:
    harness.client.submit(["true"], env={"LATIN": "caf\udce9"}, export="none", key="mine")

    command = harness.submitted[-1]
    assert (command.owner, command.key) == ("ada", "mine")
    assert json.loads(harness.read_file(command.environment).data) == {"LATIN": "caf\udce9"} | own_process_settings()
    assert (harness.folder / "gateway/files" / command.environment).stat().st_mode & 0o777 == 0o600


def test_threads_share_a_client_and_each_submission_has_its_own_key(harness: GatewayHarness) -> None:
    harness.submitted.clear()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: harness.client.submit(["echo", str(number)]), range(80)))

    assert sorted(int(command.spec.command[1]) for command in harness.submitted) == list(range(80))
    assert len({command.key for command in harness.submitted}) == 80


@pytest.mark.parametrize("store", ["memory://files", ""])
@pytest.mark.usefixtures("_sweeps_end")
def test_image_file_is_uploaded_and_read_back(harness: GatewayHarness, tmp_path: Path, store: str) -> None:
    content = os.urandom(700_000)
    (tmp_path / "a.bin").write_bytes(content)
    may_sweep = threading.Event()
    harness.while_finding_unused = lambda unused: unused and may_sweep.wait(60)
    harness.restart_gateway(FILE_STORE=store, FILE_SWEEP_INTERVAL="200ms")

    image = harness.client.add_image(ImageConfig(name="a", type="emu", functions={"f": 1}, file=tmp_path / "a.bin"))

    assert image.file == hashlib.sha256(content).hexdigest()
    assert harness.read_file(image.file, 600_000) == FileChunk(data=content[600_000:], size=700_000)
    assert harness.http("GET", f"/api/v1/files/{image.file}") == (200, content)
    assert any(harness.folder.glob(f"gateway/files/*/{image.file}")) == (not store)

    harness.client.submit(["true"], image=tmp_path / "a.bin", device_type="emu", env={"IN": store}, export="none")
    may_sweep.set()
    del harness.images["a"], harness.images[f"ada/{image.file}"]
    wait_until(lambda: not is_stored(harness, image.file), "the unused file to go")
    assert harness.http("GET", f"/api/v1/files/{image.file}")[0] == 404
    stored = json.loads(harness.read_file(harness.submitted[-1].environment).data)
    assert stored == {"IN": store} | own_process_settings()


@pytest.mark.usefixtures("_sweeps_end")
def test_sweep_spares_a_file_that_a_job_brings_just_after_it_was_found_unused(
    harness: GatewayHarness, tmp_path: Path
) -> None:
    harness.restart_gateway(FILE_SWEEP_INTERVAL="50ms")
    (file := tmp_path / "racer.xclbin").write_bytes(content := build_xclbin(["racer:racer_1"]))
    digest, verdicts = hashlib.sha256(content).hexdigest(), []

    def submit_before_the_fatal_verdict(unused: set[str]) -> None:
        verdicts.append(digest in unused)
        if digest in unused and verdicts.count(True) == 2:
            harness.client.submit(["true"], image=file)
            verdicts[:] = ["submitted"]

    harness.while_finding_unused = submit_before_the_fatal_verdict
    harness.http("POST", "/api/v1/files", content)
    wait_until(lambda: verdicts[:1] == ["submitted"] and len(verdicts) > 4, "more sweeps after the submission")

    assert harness.read_file(digest).data == content


def test_named_image_comes_from_the_catalogue_whatever_the_spec_says(harness: GatewayHarness) -> None:
    real = harness.images["filter"] = Image(name="filter", type="emu", functions={"blur": 2})
    forged = JobSpec(**SPEC, image=Image(name="filter", type="other", functions={}, file="0" * 64))

    harness.client.submit_spec(forged)

    assert harness.submitted[-1].spec.image == real
    with pytest.raises(NotFound, match="no image 'fitler'; did you mean 'filter'"):
        harness.client.submit(["true"], image="fitler")
    with pytest.raises(BadInput, match="fits emu, not u250"):
        harness.client.submit(["true"], image="filter", device_type="u250")
    harness.quarantined["filter"] = Reason(
        code="quarantined", message="filter is quarantined: it failed on two regions"
    )
    with pytest.raises(Refused, match="two regions; `refab images resume filter`"):
        harness.client.submit(["true"], image="filter")


def test_own_file_is_read_by_the_gateway_and_known_by_its_content(harness: GatewayHarness, tmp_path: Path) -> None:
    content = build_xclbin(["vadd:vadd_1"])
    for name in ("first.xclbin", "copy.xclbin"):
        (tmp_path / name).write_bytes(content)
        harness.client.submit(["true"], image=tmp_path / name)
    harness.client.submit_spec(harness.submitted[-1].spec)

    image = harness.images[f"ada/{hashlib.sha256(content).hexdigest()}"]
    assert (image.name, image.type, image.functions, image.format) == ("first", PLATFORM, {"vadd": 1}, "xclbin")
    assert [command.spec.image for command in harness.submitted[-3:]] == [image] * 3

    cut_short = json.loads(harness.http("POST", "/api/v1/files", content[:500])[1])["digest"]
    status, body = harness.http("POST", "/api/v1/jobs", {"spec": SPEC | {"image": {"file": cut_short, "type": "emu"}}})
    assert (status, json.loads(body)["error"]["message"][:29]) == (400, "the uploaded file: is damaged")


def test_only_its_owner_uses_a_jobs_terminal(harness: GatewayHarness) -> None:
    harness.set_job("5", "running", None, terminal={}, rerun=False)
    harness.set_job("6", "running", None, terminal={}, rerun=False, owner="eve")
    harness.set_job("7", "running", None)

    harness.client.write_terminal("5", b"\x03\xfe", 9, (30, 100))
    assert harness.client.read_terminal("5", 4) == TerminalChunk(data=b"$ \xff", offset=4)
    for job, message in [("6", "belongs to eve"), ("7", "has no terminal")]:
        with pytest.raises(Refused, match=message):
            harness.client.read_terminal(job)
        with pytest.raises(Refused, match=message):
            harness.client.write_terminal(job, b"x", 0)
    assert harness.typed == [WriteTerminal(job="5", offset=9, data=b"\x03\xfe", size=(30, 100))]


def test_running_job_has_the_monitors_peak_if_the_monitor_is_there(harness: GatewayHarness) -> None:
    harness.set_job("2", "running", None)
    harness.monitor_is_away = True
    assert harness.client.job("2").peak_memory_bytes is None
    harness.monitor_is_away = False
    # The gateway also goes without the peak if the monitor is slow.
    assert wait_until(lambda: harness.client.job("2").peak_memory_bytes, "the peak") == 777


def test_logs_of_an_attempt_that_never_was_are_refused_before_they_begin(harness: GatewayHarness) -> None:
    harness.set_job("8", "succeeded", 0)
    assert harness.http("GET", "/api/v1/jobs/8/logs?attempt=2&tail=1&pieces=true")[0] == 404


def test_logs_say_how_much_is_missing_after_giving_all_the_rest(harness: GatewayHarness) -> None:
    harness.set_job("3", "failed", 20, None, 3)
    harness.output |= {("3", 1): b"first\xff", ("3", 2): b"unknown length", ("3", 3): b"end"}
    received = bytearray()

    with ThreadPoolExecutor() as pool:
        bare = pool.submit(harness.http, "GET", "/api/v1/jobs/3/logs")
        with pytest.raises(OutputLost, match="the last 14 bytes of job 3, attempt 1"):
            list(map(received.extend, harness.client.stream_logs("3")))

    assert received == b"first\xffunknown lengthend"
    assert isinstance(bare.exception(), IncompleteRead)


def test_followers_resume_after_a_restart_without_a_gap_or_a_repeat(harness: GatewayHarness) -> None:
    source = Numbering("inventory/resumed")
    harness.publish(source, pack(source, events.AllocationClosed(allocation="before")))
    harness.set_job("4", "running", None)
    harness.output["4", 1] = b"one "
    output = harness.client.stream_logs("4", follow=True)
    tail = harness.client.events(types=["allocation-closed"], follow=True)
    assert (next(output), next(tail)["data"]["allocation"]) == (b"one ", "before")

    harness.stop_gateway()
    harness.publish(source, pack(source, events.AllocationClosed(allocation="meanwhile")))
    harness.output |= {("4", 1): b"one two ", ("4", 2): b"retry"}
    harness.set_job("4", "succeeded", 8, 5)
    harness.start_gateway()

    assert b"".join(output) == b"two retry"
    assert next(tail)["data"]["allocation"] == "meanwhile"
    harness.publish(source, pack(source, events.AllocationClosed(allocation="after")))
    assert next(tail)["data"]["allocation"] == "after"


def test_export_drops_void_and_repeated_messages_and_merges_samples(harness: GatewayHarness) -> None:
    control, usage = Numbering("inventory/exported"), Numbering("worker:n1/exported", prefix=USAGE)
    first, second, third = (pack(control, events.AllocationReleased(allocation=name)) for name in "abc")
    sample = events.JobUsageSampled(job="1", attempt=1, node="n1", at=0, memory_bytes=1, peak_memory_bytes=2)
    harness.publish(control, first, third)
    harness.publish(usage, pack(usage, sample))
    harness.publish(control, first, second, third)

    _, lines = harness.http("GET", "/api/v1/events?type=allocation-released&type=job-usage-sampled")

    exported = [json.loads(line)["data"].get("allocation", "sample") for line in lines.splitlines()]
    assert exported == ["a", "sample", "b", "c"]


def test_export_skips_malformed_messages_with_a_notice(harness: GatewayHarness) -> None:
    source = Numbering("scheduler/malformed")
    packets = [pack(source, events.JobReleased(job=str(number))) for number in range(7)]
    slips = [
        (b"[", b""),
        (b'"id":"', b'"id":"x'),
        (b'/4"', b'/four"'),
        (b'"time":"', b'"time":"x'),
        (b'"data"', b'"d"'),
    ]
    for packet, (right, wrong) in zip(packets[1:], slips, strict=False):
        packet.data = packet.data.replace(right, wrong)
    harness.publish(source, *packets)
    harness.run(harness.connection.request(packets[0].subject, b"without a header", timeout=60))

    command = [sys.executable, "-m", "refab_cli", "events", "export", "--type", "job-released"]
    variables = os.environ | {"REFAB_URL": harness.client.url, "REFAB_TOKEN": TOKEN}
    export = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)

    assert [json.loads(line)["data"]["job"] for line in export.stdout.splitlines()] == ["0", "6"]
    assert [line[:24] for line in export.stderr.splitlines()] == ["warning: skipped message"] * 6


def test_export_that_is_cut_off_is_an_error(harness: GatewayHarness) -> None:
    source = Numbering("scheduler/large")
    harness.publish(source, *(pack(source, events.InputSetAside(input="x", error="x" * 200_000)) for _ in range(150)))
    assert sum(1 for _ in harness.client.events(types=["input-set-aside"])) == 150
    harness.client.close()  # The buffers of that connection may have grown to hold a whole export.
    export = harness.client.events(types=["input-set-aside"])
    next(export)

    harness.restart_gateway()

    with pytest.raises(Unreachable):
        list(export)


def test_gateway_stops_although_a_sweep_drops_its_cancel(
    harness: GatewayHarness, monkeypatch: pytest.MonkeyPatch
) -> None:
    own = {"REFAB_DATA_DIR": str(harness.folder), "REFAB_TOKEN": TOKEN, "REFAB_GATEWAY_PORT": str(free_port())}
    for name, value in (harness.bus.variables("gateway") | own).items():
        monkeypatch.setenv(name, value)
    stop, outlasted = asyncio.Event(), []

    async def sweep(*arguments: object) -> None:
        stop.set()
        with suppress(asyncio.CancelledError):  # As a request does whose answer comes in the same instant.
            await asyncio.Future()
        outlasted.append(await asyncio.sleep(30))

    monkeypatch.setattr(app, "sweep_files", sweep)
    monkeypatch.setattr(compat, "RECANCEL_SECONDS", 0.01)
    asyncio.run(app.serve(stop))

    assert stop.is_set()
    assert not outlasted
