"""The step daemon, which starts tasks for `srun` on one node of a job that has several.

It is the job's own first process on each node, so the job's user, cgroups, devices and limits apply to all that it
starts. The other nodes' daemons join the first node's, which then becomes the batch script and leaves a fork to serve.
"""

import json
import os
import selectors
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from refab_common.errors import RefabError
from refab_common.slurm.lists import format_node_counts
from refab_common.system.atomic_files import write_atomically
from refab_common.system.processes import read_process_stat
from refab_slurm.steps.channel import Channel, Listener, connect, sign
from refab_slurm.steps.layout import StepRequest
from refab_slurm.steps.nodes import JobNode, own_node, resolve, with_listed_names
from refab_slurm.steps.signal_pipe import SENT_BY_USERS
from refab_slurm.steps.step_table import start_step
from refab_slurm.steps.task_runner import TaskRunner

JOIN_SECONDS = 120
SCRIPT_CHECK_SECONDS = 0.1
PORTS = range(20_000, 32_000)
"""These are below the ports that Linux gives to outgoing connections."""
CANDIDATE_PORTS = 8
ADVICE = "the job's nodes must be able to reach each other; see `address` in the settings of each worker"
_OF_A_GANG = ("REFAB_ARRAY_INDEX", "REFAB_GANG_RANK", "REFAB_GANG_SIZE", "REFAB_GANG_PEERS")
"""The job hides these variables, because its users see one job and not a gang."""
_VARIABLES_FILE = "node-variables"
_LOST_NODE_FILE = "lost-node"
"""It appears in the job's folder on the first node when an `srun` has lost its tasks on any node."""


def attempt_key(secret: str, job: str, attempt: str) -> str:
    """Each attempt has a key of its own, so that a process left from an earlier one cannot join it."""
    return sign(secret, f"{job} {attempt}".encode()).hex()


def with_daemon_variables(environment: dict[str, str]) -> dict[str, str]:
    """Adds the variables of this node's daemon for a command of `refab exec`, which is no descendant of the daemon."""
    if "REFAB_STEP_DAEMON" in environment or json.loads(environment.get("REFAB_TASKS", "{}")).get("nodes", 1) == 1:
        return environment
    try:
        with open(f"{environment['REFAB_SCRIPT_FOLDER']}/{_VARIABLES_FILE}") as file:
            added = json.load(file)
    except FileNotFoundError:
        raise RefabError("the job's nodes have not found each other yet; try again in a moment") from None
    return {name: value for name, value in environment.items() if name not in _OF_A_GANG} | dict(added)


def run_in_fork(work: Callable[[], object]) -> int:
    """Returns the pid of a new process that does the work and exits."""
    if pid := os.fork():
        return pid
    try:
        work()
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def wait_for_readable(files: Iterable[Any], timeout: float | None) -> list[Any]:
    with selectors.PollSelector() as selector:
        for file in files:
            selector.register(file, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout)]


class StepDaemon:
    """The daemon of one node. It forks for each connection of an `srun`, so that steps do not hold each other up."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        """The job's variables on this node. The daemon adds those that describe the job's nodes."""
        given = json.loads(environment["REFAB_TASKS"])
        self.position: int = given["position"]
        self._node_count: int = given["nodes"]
        self._node = own_node(environment)
        self._nodes: list[JobNode] = []
        self._peers: list[Channel] = []
        """The first node has a connection to each of the others, and each of those has one to the first."""
        self._folder = environment["REFAB_SCRIPT_FOLDER"]
        self._job = environment["REFAB_JOB_ID"].partition(".")[0]
        self._key = attempt_key(environment.pop("REFAB_STEP_SECRET"), self._job, environment["REFAB_ATTEMPT"])
        addresses = environment.get("REFAB_GANG_PEERS", self._node.address).split(",")
        # The `srun` of an `salloc` runs on the user's own machine.
        is_client_here = environment.get("REFAB_STEP_CLIENT", socket.gethostname()) == socket.gethostname()
        is_one_machine = len(set(addresses)) == 1 or all(address.startswith("127.") for address in addresses)
        self._is_loopback_only = is_one_machine and is_client_here
        self._first_address = "127.0.0.1" if self._is_loopback_only else addresses[0]

    def _candidate_ports(self) -> list[int]:
        """All nodes derive the same ports from the key. The first node listens on the first one that is free."""
        digests = (sign(self._key, b"port %d" % number) for number in range(CANDIDATE_PORTS))
        return [PORTS[int.from_bytes(digest) % len(PORTS)] for digest in digests]

    # The first node

    def gather_nodes(self) -> None:
        """Waits until the other nodes have joined, and tells each of them about all."""
        self._listener = self._listen_on_a_candidate()
        joined = {0: self._node._replace(port=self._listener.port)}
        observed = {0: "127.0.0.1"}
        deadline = time.monotonic() + JOIN_SECONDS
        while len(joined) < self._node_count:
            if time.monotonic() >= deadline:
                missing = self._node_count - len(joined)
                raise RefabError(f"{missing} of the job's nodes did not join within {JOIN_SECONDS}s; {ADVICE}")
            for readable in wait_for_readable(self._listener.sockets, deadline - time.monotonic()):
                if (peer := self._listener.advance(readable)) and (message := peer.receive())["type"] == "join":
                    self._peers.append(peer)
                    joined[message["position"]] = JobNode(*message["node"])
                    observed[message["position"]] = peer.socket.getpeername()[0].removeprefix("::ffff:")
                    observed[0] = peer.socket.getsockname()[0].removeprefix("::ffff:")
        positions = range(self._node_count)
        nodes = with_listed_names([joined[at] for at in positions], [observed[at] for at in positions])
        self._set_nodes([node._replace(address="127.0.0.1") for node in nodes] if self._is_loopback_only else nodes)
        for peer in self._peers:
            peer.send("nodes", nodes=self._nodes)

    def _listen_on_a_candidate(self) -> Listener:
        for port in self._candidate_ports():
            with suppress(OSError):
                return Listener(port, self._key, self._is_loopback_only)
        raise RefabError(f"the step daemon on {self._node.name} found no free port")

    def serve_in_background(self) -> None:
        """Leaves a process that serves until this one has ended. It is no child, so a `wait` does not wait for it."""
        # A script that needs a file makes its folder itself, and fails if that exists.
        self.environment["REFAB_SCRIPT_FOLDER"] = f"{self._folder}/script"
        script = os.getpid()
        os.waitpid(run_in_fork(lambda: run_in_fork(lambda: self._serve_for(script))), 0)
        self._close_connections()

    def _serve_for(self, script: int) -> None:
        os.setsid()
        self._ignore_signals()
        while (stat := read_process_stat(script)) and not stat.has_ended:
            self._accept(wait_for_readable(self._listener.sockets, SCRIPT_CHECK_SECONDS))
            if self._has_lost_a_node():
                break
        # A script may ignore the status of `srun`, so the other nodes fail, and the job fails with them.
        for peer in self._peers:
            peer.send("fail" if self._has_lost_a_node() else "end")

    def _has_lost_a_node(self) -> bool:
        return os.path.exists(f"{self._folder}/{_LOST_NODE_FILE}")

    # The other nodes

    def join_and_serve(self) -> None:
        """Returns when the batch script has ended."""
        self._listener = Listener(0, self._key, self._is_loopback_only)
        first = self._connect_to_first()
        self._peers.append(first)
        first.send("join", position=self.position, node=self._node._replace(port=self._listener.port))
        if (message := first.receive())["type"] == "nodes":
            self._set_nodes([JobNode(*node) for node in message["nodes"]])
            self._ignore_signals()
            while first not in (readable := wait_for_readable([first, *self._listener.sockets], None)):
                self._accept(readable)
            message = first.receive()
        if message["type"] == "fail":
            raise RefabError("a step has lost its connection to one of the job's nodes")
        if message["type"] != "end":
            raise RefabError(f"{self._node.name} has lost its connection to the job's first node")

    def _connect_to_first(self) -> Channel:
        if not resolve(self._first_address):
            raise RefabError(f"{self._node.name} cannot resolve {self._first_address}; {ADVICE}")
        began = time.monotonic()
        while True:
            waited = time.monotonic() - began
            # The first port is nearly always the right one, and its daemon may just not have started yet.
            for port in self._candidate_ports()[: 1 + int(waited / 3)]:
                try:
                    return connect(self._first_address, port, self._key, timeout=5)
                except OSError as error:
                    if waited > JOIN_SECONDS:
                        problem = f"{self._node.name} cannot reach {self._first_address} ({error})"
                        raise RefabError(f"{problem}; {ADVICE}") from None
            time.sleep(min(1, 0.02 + waited / 10))

    # All nodes

    def _set_nodes(self, nodes: list[JobNode]) -> None:
        self._nodes = nodes
        names = ",".join(node.listed_name for node in nodes)
        added = {
            "SLURM_JOB_NODELIST": names,
            "SLURM_NODELIST": names,
            "SLURMD_NODENAME": nodes[self.position].listed_name,
            "SLURM_JOB_CPUS_PER_NODE": format_node_counts(node.cpus for node in nodes),
            "REFAB_JOB_ID": self._job,
            "REFAB_STEP_DAEMON": f"{nodes[0].address} {nodes[0].port}",
            "REFAB_STEP_KEY": self._key,
        }
        self.environment |= added
        os.makedirs(self._folder, 0o700, exist_ok=True)
        write_atomically(Path(self._folder, _VARIABLES_FILE), json.dumps(added).encode(), mode=0o600)
        # MPICH's mpirun would give all ranks this node's variables, and so its GPUs. They get their own from srun.
        self.environment.setdefault("HYDRA_ENV", "none")
        for name in _OF_A_GANG:
            self.environment.pop(name, None)

    def _ignore_signals(self) -> None:
        """A signal to the job is meant for its script or tasks, which may still start steps as they clean up.

        Ignoring SIGCHLD also spares the daemon from reaping its forks.
        """
        for number in SENT_BY_USERS:
            signal.signal(number, signal.SIG_IGN)

    def _close_connections(self) -> None:
        self._listener.close()
        for peer in self._peers:
            peer.close()

    def _accept(self, readable: list[Any]) -> None:
        for channel in filter(None, map(self._listener.advance, readable)):
            run_in_fork(partial(self._serve_srun, channel))
            channel.close()

    def _serve_srun(self, channel: Channel) -> None:
        self._close_connections()
        while (message := channel.receive())["type"] != "closed":
            if message["type"] == "list_nodes":
                channel.send("nodes", nodes=self._nodes)
            elif message["type"] == "start_step":
                on_wait = partial(channel.send, "waiting")
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A step that still waits must not outlast the job.
                step = start_step(self._folder, StepRequest(*message["request"]), self._nodes, on_wait)
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
                channel.send("step", step=step)
            elif message["type"] == "lost_node" and len(self._nodes) > 1:
                Path(self._folder, _LOST_NODE_FILE).touch()
            elif message["type"] == "launch":
                TaskRunner(channel, self.environment).run(message)
                return
