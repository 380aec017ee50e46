"""One process that speaks the protocol of many workers. Their jobs succeed at once, and no process is started.

Unlike real workers they keep no database, await no acknowledgement, and send no usage samples or step records.
They share one connection, which has a service's rights.
"""

import json
import secrets
import sys
import time
from collections import defaultdict
from typing import Any

from benchmarks.bus import Bus
from refab_common.bus.wire import Numbering
from refab_common.contracts import events
from refab_common.contracts.base import Event
from refab_common.contracts.resources import Node
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.subjects import HEARTBEATS, LIVE
from refab_common.units import GIB

TICK_SECONDS = 0.02
JOINS_PER_TICK = 100
"""Nothing here sends again, so the stream must not be flooded."""


class StandIn:
    def __init__(self, bus: Bus, name: str, cpus: int) -> None:
        self._bus = bus
        self.node = Node(name=name, worker=secrets.token_hex(4), cpus=cpus, memory_bytes=256 * GIB)
        self._numbering = Numbering(f"worker:{name}/{self.node.worker}")

    def join(self) -> None:
        self._emit([(events.NodeReported(node=self.node), "")])

    def send_heartbeat(self) -> None:
        self._bus.publish(f"{HEARTBEATS}.{self.node.name}", f"{self.node.name} {self.node.worker}".encode())

    def answer(self, inputs: list[dict[str, Any]]) -> None:
        node, now = self.node.name, time.time()
        started: list[tuple[Event, str]] = []
        exited: list[tuple[Event, str]] = []
        others: list[tuple[Event, str]] = []
        for event in inputs:
            cause, data = event["id"], event["data"]
            match event["type"]:
                case events.JobsAssigned.type:
                    for run in (run for batch in data["batches"] for run in batch["runs"]):
                        started.append((events.JobStarted(**run, node=node, at=now), cause))
                        exited.append((events.JobExited(**run, node=node, at=now, **_SUCCESS), cause))
                case events.AllocationCloseRequested.type:
                    others.append((events.AllocationClosed(allocation=data["allocation"]), cause))
                case events.NodeReportRequested.type:
                    others.append((events.NodeReported(node=self.node), cause))
                # A recall needs no answer: its jobs have exited, so there is none to return.
        self._emit(started + exited + others)

    def _emit(self, reports: list[tuple[Event, str]]) -> None:
        for packet in self._numbering.pack(time.time(), reports):
            self._bus.publish(packet.subject, packet.data, packet.headers(self._numbering.source, confirmed=0))


_SUCCESS: dict[str, Any] = {
    "outcome": "exited",
    "exit_code": 0,
    "peak_memory_bytes": 1024 * 1024,
    "stdout_bytes": 0,
    "stderr_bytes": 0,
}


def serve(bus: Bus, count: int, cpus: int, takes_jobs: bool) -> None:
    """Runs until the bus closes the connection."""
    workers: list[StandIn] = []
    beats_per_second = count / RuntimeSettings().heartbeat_interval
    began, beats, next_tick = time.monotonic(), 0, 0.0
    while True:
        if (now := time.monotonic()) >= next_tick:
            next_tick = now + TICK_SECONDS
            for number in range(len(workers), min(count, len(workers) + JOINS_PER_TICK)):
                workers.append(worker := StandIn(bus, f"stand-in-{number}", cpus))
                if takes_jobs:
                    bus.subscribe(f"{LIVE}.*.*.{worker.node.name}", number)
                worker.join()
            # Spread over the interval, as those of separate machines are.
            while beats < (now - began) * beats_per_second:
                workers[beats % len(workers)].send_heartbeat()
                beats += 1
        inputs: dict[int, list[dict[str, Any]]] = defaultdict(list)
        for number, data in bus.exchange(TICK_SECONDS):
            inputs[number] += json.loads(data)
        for number, batch in inputs.items():
            workers[number].answer(batch)


if __name__ == "__main__":
    serve(Bus(from_environment(RuntimeSettings)), *json.loads(sys.argv[1]))
