"""Runs a real gateway on a real bus, with fake services behind it."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from collections.abc import Coroutine, Iterator
from contextlib import AsyncExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from refab import Client, NotFound, Unreachable
from refab_common.bus.responder import answering
from refab_common.bus.rpc import ask
from refab_common.bus.streams import open_session
from refab_common.bus.wire import Numbering
from refab_common.contracts.base import Done, Reason
from refab_common.contracts.jobs import Attempt, Job, JobSpec
from refab_common.contracts.requests.accelerator import AddImage, Files, FindUnusedFiles, Images, ListImages
from refab_common.contracts.requests.gateway import FileChunk, ReadFile
from refab_common.contracts.requests.monitor import GetPeaks, OutputChunk, Peak, Peaks, ReadOutput
from refab_common.contracts.requests.scheduler import AwaitJob, AwaitJobs, GetJob, Progress, SubmitJob, Submitted
from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.contracts.resources import Image
from refab_common.storage.outbox import Packet
from refab_ops.local_cluster.ports import free_port
from support.servers import NatsServer
from support.waiting import wait_until

TOKEN = "a-token"


class GatewayHarness:
    """A gateway process, its NATS server, and fake services that answer the gateway's requests.

    A test fills in `jobs`, `output` and `images` to decide what the fake services answer, and reads `submitted` and
    `typed` to see what they were sent. The fake services run on an event loop in a background thread.
    """

    def __init__(self, bus: NatsServer, folder: Path) -> None:
        self.bus, self.folder, self.port = bus, folder, free_port(besides=bus.port)
        self.client = Client(f"http://127.0.0.1:{self.port}", TOKEN)
        self.submitted: list[SubmitJob] = []
        self.jobs: dict[str, Job] = {}
        self.output: dict[tuple[str, int], bytes] = {}
        self.images: dict[str, Image] = {}
        self.quarantined: dict[str, Reason] = {}
        self.while_finding_unused = lambda digests: None
        self.typed: list[WriteTerminal] = []
        self.monitor_is_away = False
        self.loop, self.services = asyncio.new_event_loop(), AsyncExitStack()

    def run(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    async def start_services(self) -> None:
        async def submit(command: SubmitJob) -> Submitted:
            self.submitted.append(command)
            return Submitted(id="1", jobs=1)

        async def get_job(query: GetJob) -> Job:
            if query.job not in self.jobs:
                raise NotFound(f"there is no job {query.job}")
            return self.jobs[query.job]

        async def await_jobs(query: AwaitJobs) -> Progress:
            await asyncio.sleep(0.05)
            return Progress(jobs={}, settled=self.jobs[query.jobs[0]].state != "running")

        async def await_job(query: AwaitJob) -> Job:
            await asyncio.sleep(0.05)
            return self.jobs[query.job]

        async def read_output(query: ReadOutput) -> OutputChunk:
            whole = self.output.get((query.job, query.attempt), b"")
            await asyncio.sleep(0 if whole[query.offset :] else min(query.patience, 1) / 20)
            return OutputChunk(data=whole[query.offset :][:4], length=len(whole), path="/log")

        async def get_peaks(query: GetPeaks) -> Peaks:
            if self.monitor_is_away:
                raise Unreachable("the monitor does not answer")
            return Peaks(peaks=[Peak(job=job, attempt=n, memory_bytes=777) for job, n in query.attempts])

        async def add_image(command: AddImage) -> Any:
            self.images[command.image.key] = command.image
            return command.image

        async def list_images(query: ListImages) -> Images:
            images = [image for image in self.images.values() if image.owner in (None, query.owner)]
            return Images(images=images, quarantined=self.quarantined)

        async def find_unused(query: FindUnusedFiles) -> Files:
            unused = set(query.digests) - {image.file for image in self.images.values()}
            await asyncio.to_thread(self.while_finding_unused, unused)
            return Files(digests=unused)

        async def read_terminal(query: ReadTerminal) -> TerminalChunk:
            return TerminalChunk(data=b"$ \xff", offset=query.offset)

        async def write_terminal(keys: WriteTerminal) -> Done:
            self.typed.append(keys)
            return Done()

        for service, answers in {
            "scheduler": {SubmitJob: submit, GetJob: get_job, AwaitJobs: await_jobs, AwaitJob: await_job},
            "monitor": {ReadOutput: read_output, GetPeaks: get_peaks},
            "accelerator": {
                AddImage: add_image,
                ListImages: list_images,
                FindUnusedFiles: find_unused,
            },
            "worker:n1": {ReadTerminal: read_terminal, WriteTerminal: write_terminal},
        }.items():
            self.connection = await self.services.enter_async_context(answering(self.bus.settings(), service, answers))

    def start_gateway(self, **settings: str) -> None:
        settings |= {"DATA_DIR": str(self.folder), "TOKEN": TOKEN, "USER": "ada"}
        variables = {f"REFAB_{name}": value for name, value in (settings | {"GATEWAY_PORT": str(self.port)}).items()}
        self.gateway = subprocess.Popen(
            [sys.executable, "-m", "refab_cli", "serve", "gateway"],
            env=os.environ | self.bus.variables("gateway") | variables,
        )

    def stop_gateway(self) -> None:
        self.gateway.terminate()
        assert self.gateway.wait(30) == 0

    def restart_gateway(self, **settings: str) -> None:
        self.stop_gateway()
        self.start_gateway(**settings)
        wait_until(self.is_up, "the gateway")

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

    def set_job(self, id: str, state: str, *lengths: int | None, owner: str = "ada", **spec: Any) -> None:
        """One attempt for each length. The last is still going if the job is running."""
        attempts = [
            Attempt(number=number, node="n1", outcome="exited", stdout_bytes=length)
            for number, length in enumerate(lengths, 1)
        ]
        if state == "running":
            attempts[-1] = Attempt(number=len(attempts), node="n1")
        fields = dict.fromkeys(["reason", "exit_code", "peak_memory_bytes"])
        fields["spec"] = JobSpec(command=["true"], folder="/", **spec)
        self.jobs[id] = Job(id=id, name="true", owner=owner, submitted_at=0, state=state, attempts=attempts, **fields)

    def publish(self, source: Numbering, *packets: Packet, confirmed: int = 0) -> None:
        async def publish() -> None:
            async with open_session(self.bus.settings(), "test") as session:
                for packet in packets:
                    headers = packet.headers(source.source, confirmed)
                    await session.jetstream.publish(packet.subject, packet.data, headers=headers)

        self.run(publish())

    def read_file(self, digest: str, offset: int = 0) -> FileChunk:
        return self.run(ask(self.connection, ReadFile(digest=digest, offset=offset)))


@contextmanager
def running_gateway(tmp_path_factory: Any, **settings: str) -> Iterator[GatewayHarness]:
    harness = GatewayHarness(NatsServer(tmp_path_factory.mktemp("nats")), tmp_path_factory.mktemp("data"))
    threading.Thread(target=harness.loop.run_forever, daemon=True).start()
    harness.bus.start()
    harness.start_gateway(**settings)
    try:
        harness.run(harness.start_services())
        wait_until(harness.is_up, "the gateway")
        yield harness
        harness.run(harness.services.aclose())
    finally:
        harness.loop.call_soon_threadsafe(harness.loop.stop)
        harness.bus.kill()
        harness.stop_gateway()
