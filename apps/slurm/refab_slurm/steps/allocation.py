"""How `srun` reaches the nodes of its job: by a fork on a job's only node, and by the step daemons on several."""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

from refab_common.errors import RefabError
from refab_slurm.steps.channel import Channel, Message, connect
from refab_slurm.steps.daemon import run_in_fork
from refab_slurm.steps.layout import NodeShare, StepRequest
from refab_slurm.steps.nodes import JobNode, own_node, with_listed_names
from refab_slurm.steps.step_table import Step, start_step
from refab_slurm.steps.task_runner import TaskRunner


class LocalAllocation:
    """A job on one node. It needs no daemon, so a script that never calls `srun` pays nothing for it."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.nodes = [own_node(environment)]

    def start_step(self, request: StepRequest, on_wait: Callable[[], None]) -> Step:
        return start_step(self._environment["REFAB_SCRIPT_FOLDER"], request, self.nodes, on_wait)

    def reachable_names(self) -> list[str]:
        return [node.listed_name for node in with_listed_names(self.nodes, ["127.0.0.1"])]

    def launch(self, position: int, launch: Message) -> Channel:
        ours, theirs = map(Channel, socket.socketpair())

        def run_tasks() -> None:
            ours.close()
            TaskRunner(theirs, self._environment).run(launch)

        self._runner = run_in_fork(run_tasks)
        theirs.close()
        return ours

    def report_lost_node(self) -> None:
        """The job's only node is still there, so the status of `srun` is all that there is to report."""

    def close(self) -> None:
        """The fork also holds the step's place in the table, so the next step could not start before it has gone."""
        os.waitpid(self._runner, 0)


class RemoteAllocation:
    """A job with step daemons. The step keeps its CPUs for as long as the connection to the first node is open."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._key = environment["REFAB_STEP_KEY"]
        address, port = environment["REFAB_STEP_DAEMON"].split()
        self._first = self._connect(address, int(port))
        self._first.send("list_nodes")
        self.nodes = [JobNode(*node) for node in self._reply()["nodes"]]

    def _connect(self, address: str, port: int) -> Channel:
        try:
            return connect(address, port, self._key)
        except OSError as error:
            raise RefabError(f"cannot reach the job on {address}, which may have ended ({error})") from None

    def _reply(self) -> Message:
        if (message := self._first.receive())["type"] == "closed":
            raise RefabError("Unable to create step: Job/step already completing or completed")
        return message

    def start_step(self, request: StepRequest, on_wait: Callable[[], None]) -> Step:
        self._first.send("start_step", request=request)
        if (reply := self._reply())["type"] == "waiting":
            on_wait()
            reply = self._reply()
        number, shares = reply["step"]
        return Step(number, [NodeShare(*share) for share in shares])

    def reachable_names(self) -> list[str]:
        return [node.listed_name for node in self.nodes]

    def launch(self, position: int, launch: Message) -> Channel:
        try:
            channel = self._connect(self.nodes[position].address, self.nodes[position].port)
        except RefabError:
            self.report_lost_node()
            self.close()
            raise
        channel.send("launch", **launch)
        return channel

    def report_lost_node(self) -> None:
        """Makes the job fail, because tasks have been dropped, or may be running on without their `srun`."""
        self._first.send("lost_node")

    def close(self) -> None:
        """Waits until the first node has freed the step's CPUs, so that the next step does not find them in use."""
        with suppress(OSError):  # The first node may have gone already.
            self._first.socket.shutdown(socket.SHUT_WR)
        self._first.receive()


Allocation = LocalAllocation | RemoteAllocation


def find_allocation(environment: Mapping[str, str]) -> Allocation | None:
    """Returns the job that this process is in. It reads no SLURM_ variable, because Snakemake removes those."""
    if "REFAB_STEP_DAEMON" in environment:
        return RemoteAllocation(environment)
    return LocalAllocation(environment) if "REFAB_TASKS" in environment else None
