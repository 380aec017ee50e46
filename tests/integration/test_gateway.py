"""The gateway and the client on a real bus. The test plays the services, so that it can make them misbehave."""

import asyncio
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing
from http.client import HTTPConnection, IncompleteRead
from pathlib import Path
from typing import Any

import pytest

from refab import BadInput, Client, ImageConfig, NotFound, OutputLost, Refused, Unreachable
from refab_cli.local.ports import free_port
from refab_common.contracts import events, requests
from refab_common.contracts.base import Event
from refab_common.contracts.jobs import Attempt, Job, JobSpec
from refab_common.runtime.requests import answering, ask
from refab_common.runtime.settings import RuntimeSettings
from refab_common.runtime.streams import open_session
from refab_common.wire import USAGE, Numbering, Packet
from support.servers import NatsServer
from support.waiting import wait_until

TOKEN = "a-token"


class Stage:
    def __init__(self, bus: NatsServer, folder: Path) -> None:
        self.bus, self.folder, self.port = bus, folder, free_port()
        self.client = Client(f"http://127.0.0.1:{self.port}", TOKEN)
        self.submitted: list[requests.SubmitJob] = []
        self.jobs: dict[str, Job] = {}
        self.output: dict[tuple[str, int], bytes] = {}
        self.monitor_is_away = False
        self.loop, self.services = asyncio.new_event_loop(), AsyncExitStack()

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    async def start_services(self) -> None:
        async def submit(command: requests.SubmitJob) -> requests.Submitted:
            self.submitted.append(command)
            return requests.Submitted(id="1", jobs=1)

        async def get_job(query: requests.GetJob) -> Job:
            if query.job not in self.jobs:
                raise NotFound(f"there is no job {query.job}")
            return self.jobs[query.job]

        async def await_jobs(query: requests.AwaitJobs) -> requests.Progress:
            await asyncio.sleep(0.05)
            return requests.Progress(jobs={}, settled=self.jobs[query.jobs[0]].state != "running")

        async def read_output(query: requests.ReadOutput) -> requests.OutputChunk:
            whole = self.output.get((query.job, query.attempt), b"")
            await asyncio.sleep(0 if whole[query.offset :] else query.patience / 20)
            return requests.OutputChunk(data=whole[query.offset :][:4], length=len(whole), path="/log")

        async def get_peaks(query: requests.GetPeaks) -> requests.Peaks:
            if self.monitor_is_away:
                raise Unreachable("the monitor does not answer")
            return requests.Peaks(peaks=dict.fromkeys(query.attempts, 777))

        async def add_image(command: requests.AddImage) -> Any:
            return command.image

        for service, answers in {
            "scheduler": {requests.SubmitJob: submit, requests.GetJob: get_job, requests.AwaitJobs: await_jobs},
            "monitor": {requests.ReadOutput: read_output, requests.GetPeaks: get_peaks},
            "accelerator": {requests.AddImage: add_image},
        }.items():
            self.connection = await self.services.enter_async_context(answering(self.bus.url, service, answers))

    def start_gateway(self, **settings: str) -> None:
        settings |= {"NATS_URL": self.bus.url, "DATA_DIR": str(self.folder), "TOKEN": TOKEN, "USER": "ada"}
        variables = {f"REFAB_{name}": value for name, value in (settings | {"GATEWAY_PORT": str(self.port)}).items()}
        self.gateway = subprocess.Popen(
            [sys.executable, "-m", "refab_cli", "serve", "gateway"], env=os.environ | variables
        )

    def stop_gateway(self) -> None:
        self.gateway.terminate()
        assert self.gateway.wait(30) == 0

    def is_up(self) -> bool:
        try:
            return self.http("GET", "/healthz", token="") == (200, b'{"status":"ok"}')
        except OSError:
            return False

    def http(self, method: str, path: str, body: object = None, token: str = TOKEN) -> tuple[int, bytes]:
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body)
            connection.request(method, path, data, {"Authorization": f"Bearer {token}"} if token else {})
            response = connection.getresponse()
            return response.status, response.read()

    def set_job(self, id: str, state: str, *lengths: int | None) -> None:
        """One attempt for each length. The last is still going if the job is running."""
        attempts = [
            Attempt(number=number, node="n1", outcome="exited", stdout_bytes=length)
            for number, length in enumerate(lengths, 1)
        ]
        if state == "running":
            attempts[-1] = Attempt(number=len(attempts), node="n1")
        unknown = dict.fromkeys(["reason", "exit_code", "peak_memory_bytes"])
        spec = JobSpec(command=["true"], folder="/")
        self.jobs[id] = Job(
            id=id, name="true", owner="ada", submitted_at=0, state=state, attempts=attempts, spec=spec, **unknown
        )

    def publish(self, source: Numbering, *packets: Packet, confirmed: int = 0) -> None:
        async def publish() -> None:
            async with open_session(RuntimeSettings(nats_url=self.bus.url), "test") as session:
                for packet in packets:
                    headers = packet.headers(source.source, confirmed)
                    await session.jetstream.publish(packet.subject, packet.data, headers=headers)

        self.run(publish())

    def read_file(self, digest: str, offset: int = 0) -> requests.FileChunk:
        return self.run(ask(self.connection, requests.ReadFile(digest=digest, offset=offset)))


def pack(source: Numbering, event: Event) -> Packet:
    return source.pack(1e9, [(event, "")])[0]


@pytest.fixture(scope="module")
def stage(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Stage]:
    stage = Stage(NatsServer(tmp_path_factory.mktemp("nats")), tmp_path_factory.mktemp("data"))
    threading.Thread(target=stage.loop.run_forever, daemon=True).start()
    stage.bus.start()
    stage.start_gateway()
    try:
        stage.run(stage.start_services())
        wait_until(stage.is_up, "the gateway")
        yield stage
        stage.run(stage.services.aclose())
    finally:
        stage.loop.call_soon_threadsafe(stage.loop.stop)
        stage.bus.kill()
        stage.stop_gateway()


@pytest.mark.parametrize("token", ["", "wrong", TOKEN + "x"])
@pytest.mark.parametrize("path", ["/api/v1/jobs", "/api/v1/events", "/api/v1/nothing"])
def test_every_route_needs_the_token(stage: Stage, token: str, path: str) -> None:
    status, body = stage.http("GET", path, token=token)
    assert (status, json.loads(body)["error"]["code"]) == (401, "refused")


SPEC = {"command": ["true"], "folder": "/"}


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "message"),
    [
        ("POST", "/jobs", b"{", 400, "not JSON"),
        ("POST", "/jobs", [], 400, "JSON object"),
        ("POST", "/jobs", {"spec": SPEC | {"cpus": -1}}, 400, "spec.cpus"),
        ("POST", "/jobs", {"spec": SPEC | {"command": ["\udcff"]}}, 400, "spec.command"),
        ("POST", "/jobs", {"spec": SPEC, "env": {}}, 400, "'env' is not a known key"),
        ("POST", "/jobs", {"spec": SPEC, "owner": "eve"}, 400, "come from the token"),
        ("POST", "/jobs", {"spec": SPEC, "environment": {"A=B": ""}}, 400, "cannot name a variable"),
        ("POST", "/jobs", {"spec": SPEC, "environment": {"A": "\0"}}, 400, "without a NUL"),
        ("POST", "/jobs/wait", {"jobs": []}, 400, "must not be empty"),
        ("GET", "/jobs?state=asleep", None, 400, "state"),
        ("GET", "/jobs/x", None, 400, "not a job id"),
        ("GET", "/jobs/99/logs", None, 404, "no job 99"),
        ("GET", "/events?type=job-begun", None, 400, "job-started"),
        ("GET", "/files/abc", None, 400, "digest"),
        ("GET", f"/files/{'0' * 64}", None, 404, "no file"),
        ("GET", "/set-aside?service=a.b", None, 400, "not a service"),
        ("POST", "/images", {"name": "a", "type": "t", "functions": {"f": 1}, "file": "0" * 64}, 409, "upload it"),
        ("GET", "/nothing", None, 404, "no route"),
        ("DELETE", "/jobs", None, 405, "no route"),
        ("GET", "/status", None, 503, "does not answer"),
    ],
)
def test_errors_name_their_cause(stage: Stage, method: str, path: str, body: object, status: int, message: str) -> None:
    given, answer = stage.http(method, f"/api/v1{path}", body)
    assert given == status
    assert message in json.loads(answer)["error"]["message"]


def test_client_raises_the_error_that_the_gateway_names(stage: Stage) -> None:
    with pytest.raises(NotFound):
        stage.client.job("99")
    with pytest.raises(BadInput, match="without a NUL"):
        stage.client.submit(["true"], env={"A": "\0"})
    with pytest.raises(Refused, match="REFAB_TOKEN"):
        Client(stage.client.url, "wrong").status()


def test_environment_goes_to_the_store_and_only_its_digest_to_the_bus(stage: Stage) -> None:
    stage.client.submit(["true"], env={"LATIN": "caf\udce9"}, export="none", key="mine")

    command = stage.submitted[-1]
    assert (command.owner, command.key) == ("ada", "mine")
    assert json.loads(stage.read_file(command.environment).data) == {"LATIN": "caf\udce9"}
    assert (stage.folder / "gateway/files" / command.environment).stat().st_mode & 0o777 == 0o600


def test_threads_share_a_client_and_each_submission_has_its_own_key(stage: Stage) -> None:
    stage.submitted.clear()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: stage.client.submit(["echo", str(number)]), range(80)))

    assert sorted(int(command.spec.command[1]) for command in stage.submitted) == list(range(80))
    assert len({command.key for command in stage.submitted}) == 80


@pytest.mark.parametrize("store", ["memory://files", ""])
def test_image_file_is_uploaded_and_read_back(stage: Stage, tmp_path: Path, store: str) -> None:
    content = os.urandom(700_000)
    (tmp_path / "a.bin").write_bytes(content)
    stage.stop_gateway()
    stage.start_gateway(FILE_STORE=store)
    wait_until(stage.is_up, "the gateway")

    image = stage.client.add_image(ImageConfig(name="a", type="emu", functions={"f": 1}, file=tmp_path / "a.bin"))

    assert image.file == hashlib.sha256(content).hexdigest()
    assert stage.read_file(image.file, 600_000) == requests.FileChunk(data=content[600_000:], size=700_000)
    assert stage.http("GET", f"/api/v1/files/{image.file}") == (200, content)
    assert (stage.folder / "gateway/files" / image.file).exists() == (not store)


def test_running_job_has_the_monitors_peak_if_the_monitor_is_there(stage: Stage) -> None:
    stage.set_job("2", "running", None)
    stage.monitor_is_away = True
    assert stage.client.job("2").peak_memory_bytes is None
    stage.monitor_is_away = False
    assert stage.client.job("2").peak_memory_bytes == 777


def test_logs_say_how_much_is_missing_after_giving_all_the_rest(stage: Stage) -> None:
    stage.set_job("3", "failed", 20, None, 3)
    stage.output |= {("3", 1): b"first\xff", ("3", 2): b"unknown length", ("3", 3): b"end"}
    received = bytearray()

    with ThreadPoolExecutor() as pool:
        bare = pool.submit(stage.http, "GET", "/api/v1/jobs/3/logs")
        with pytest.raises(OutputLost, match="the last 14 bytes of job 3, attempt 1"):
            list(map(received.extend, stage.client.stream_logs("3")))

    assert received == b"first\xffunknown lengthend"
    assert isinstance(bare.exception(), IncompleteRead)


def test_followers_resume_after_a_restart_without_a_gap_or_a_repeat(stage: Stage) -> None:
    source = Numbering("inventory/resumed")
    stage.publish(source, pack(source, events.AllocationClosed(allocation="before")))
    stage.set_job("4", "running", None)
    stage.output["4", 1] = b"one "
    output = stage.client.stream_logs("4", follow=True)
    tail = stage.client.events(types=["allocation-closed"], follow=True)
    assert (next(output), next(tail)["data"]["allocation"]) == (b"one ", "before")

    stage.stop_gateway()
    stage.publish(source, pack(source, events.AllocationClosed(allocation="meanwhile")))
    stage.output |= {("4", 1): b"one two ", ("4", 2): b"retry"}
    stage.set_job("4", "succeeded", 8, 5)
    stage.start_gateway()

    assert b"".join(output) == b"two retry"
    assert next(tail)["data"]["allocation"] == "meanwhile"
    stage.publish(source, pack(source, events.AllocationClosed(allocation="after")))
    assert next(tail)["data"]["allocation"] == "after"


def test_export_drops_void_and_repeated_messages_and_merges_samples(stage: Stage) -> None:
    control, usage = Numbering("inventory/exported"), Numbering("worker:n1/exported", prefix=USAGE)
    first, second, third = (pack(control, events.AllocationReleased(allocation=name)) for name in "abc")
    sample = events.JobUsageSampled(job="1", attempt=1, node="n1", at=0, memory_bytes=1, peak_memory_bytes=2)
    stage.publish(control, first, third)
    stage.publish(usage, pack(usage, sample))
    stage.publish(control, first, second, third)

    _, lines = stage.http("GET", "/api/v1/events?type=allocation-released&type=job-usage-sampled")

    exported = [json.loads(line)["data"].get("allocation", "sample") for line in lines.splitlines()]
    assert exported == ["a", "sample", "b", "c"]


def test_export_that_is_cut_off_is_an_error(stage: Stage) -> None:
    source = Numbering("scheduler/large")
    stage.publish(source, *(pack(source, events.InputSetAside(input="x", error="x" * 200_000)) for _ in range(150)))
    assert sum(1 for _ in stage.client.events(types=["input-set-aside"])) == 150
    export = stage.client.events(types=["input-set-aside"])
    next(export)

    stage.stop_gateway()
    stage.start_gateway()
    wait_until(stage.is_up, "the gateway")

    with pytest.raises(Unreachable):
        list(export)
