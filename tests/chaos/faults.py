"""The faults. Each begins, lasts while the load goes on, and is mended before its function returns."""

import asyncio
import resource
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import asyncpg
import psutil

from chaos.cluster import NODES, SERVICES
from chaos.disks import filled, has_own_mounts
from chaos.malformed import publish_malformed
from chaos.power import lose_power
from chaos.processes import RefabProcess

WORKERS = tuple(f"worker:{node}" for node in NODES)
REFAB = (*SERVICES, "gateway", *WORKERS)
CLOCK_STEPS = (-7200, -600, -5, 5, 300)
"""A seed's steps forward stay short of the hour for which a submit's key is good."""


class Fault(NamedTuple):
    inject: Callable
    targets: Callable
    """Those that a layout has, if any."""
    is_alone: bool = False
    """No other fault is injected at the same time."""


class Takeover(NamedTuple):
    service: str
    signal: str
    seconds: float
    starved: float
    """The seconds of those in which the standby, or the one who asked, was waiting for a CPU."""


def kill(cluster, target, chance):
    with cluster.leader(target).dead():
        cluster.pause(chance.uniform(0, 1))


def stop(cluster, target, chance):
    with cluster.leader(target).stopped():
        cluster.pause(chance.choice([0.5, 2, 4]))


def kill_launchers(cluster, target, chance):
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(cluster.leader(target).pid).children():
            with suppress(psutil.NoSuchProcess):
                if "launcher" in " ".join(child.cmdline()):
                    child.kill()


def failover(cluster, target, chance):
    return _take_over(cluster, target, signal.SIGKILL)


def deposed_leader(cluster, target, chance):
    return _take_over(cluster, target, signal.SIGSTOP)


def _take_over(cluster, service, number):
    """Timed as a user sees it: from the signal until a request through the gateway is answered."""
    cluster.await_health()
    roles = cluster.wait(lambda: len(roles := cluster.roles(service)) == 2 and roles, f"a standby for the {service}")
    leader, waiters = roles["leads"], (roles["standing by"].pid, "thread-self")
    began, starved = time.monotonic(), _waited_for_cpu(waiters)
    with leader.dead() if number == signal.SIGKILL else leader.stopped():
        cluster.pause(0.05)  # For the signal to arrive.
        cluster.retry_until_answered(lambda: cluster.client.set_aside(service), f"the standby {service} to take over")
        takeover = Takeover(service, number.name, time.monotonic() - began, _waited_for_cpu(waiters) - starved)
        cluster.pause(0.5)  # The new leader's state moves on from the old one's.
    return takeover


def _waited_for_cpu(processes):
    with suppress(OSError):
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) for pid in processes) / 1e9
    return 0


def restart_database(cluster, target, chance):
    (server,) = cluster.copies("postgres")
    server.shut_down()
    cluster.pause(chance.uniform(0, 1))
    server.start()


def restart_bus(cluster, target, chance, meanwhile=lambda: None):
    with ExitStack() as down:
        for server in cluster.buses:
            down.enter_context(server.dead())
        meanwhile()
        cluster.pause(chance.uniform(0, 1))


def lose_bus_tail(cluster, target, chance):
    (server,) = cluster.buses
    store, copy = server.disk / server.name, server.disk / "earlier"
    with server.stopped():
        shutil.copytree(store, copy)
    cluster.pause(chance.uniform(0.3, 2))
    restart_bus(cluster, target, chance, lambda: (shutil.rmtree(store), copy.rename(store)))


def lose_bus_store(cluster, target, chance):
    restart_bus(cluster, target, chance, lambda: [shutil.rmtree(server.disk / server.name) for server in cluster.buses])


def lose_bus_node(cluster, target, chance):
    """It dies, or falls silent as a machine does. It comes back once the other two have run a job without it."""
    server = cluster.leader(target)
    with chance.choice([server.dead, server.stopped])():
        cluster.await_health()
        _await_progress(cluster)


def _await_progress(cluster):
    def succeeded():
        return cluster.retry_until_answered(cluster.client.status, "the status").jobs["succeeded"]

    before = succeeded()
    cluster.wait(lambda: succeeded() > before, "a job to succeed")


def cut_off_worker(cluster, target, chance):
    """Until its jobs have been given up, and have had the time to run elsewhere."""
    node, how = target.removeprefix("worker:"), chance.choice(["stall", "cut"])
    for link in cluster.links[node]:
        getattr(link, how)()
    cluster.wait(
        lambda: (node, "unreachable") in [(one.name, one.state) for one in cluster.client.nodes()], "its silence"
    )
    cluster.pause(chance.uniform(1, 3))
    for link in cluster.links[node]:
        link.mend()


def fill_disk(cluster, target, chance):
    part, seconds = cluster.leader(target), chance.uniform(1, 3)
    if not has_own_mounts():
        with suppress(ProcessLookupError):
            before = resource.prlimit(pid := part.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
            cluster.pause(seconds)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
        return
    with filled(part.disk) as shrink:
        for _ in range(20):
            shrink()
            cluster.pause(seconds / 20)
    if part in cluster.buses:  # NATS turns JetStream off for good when a write fails.
        restart_bus(cluster, target, chance)


def step_clock(cluster, target, chance):
    """It stays off for the rest of the seed."""
    seconds = chance.choice(CLOCK_STEPS)
    if target == "postgres":
        with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            asyncio.run(_step_database_clock(cluster, seconds))
        return
    for part in cluster.parts if target == "all" else [cluster.leader(target)]:
        if isinstance(part, RefabProcess):
            part.step_clock(seconds)
    cluster.pause(1)


async def _step_database_clock(cluster, seconds):
    """Only the leases read that clock, so moving them the other way is the same."""
    for service in SERVICES:
        connection = await asyncpg.connect(cluster.database_url.replace("{service}", service), timeout=10)
        try:
            await connection.execute("UPDATE source SET lease_until = lease_until - $1", float(seconds), timeout=10)
        finally:
            connection.terminate()


def send_malformed(cluster, target, chance):
    cluster.retry_until_answered(
        lambda: publish_malformed(cluster.bus_settings, chance), "the bus to take malformed messages"
    )


def _database(layout):
    return ("postgres",) * (layout.database == "postgres")


def _servers(layout):
    return (*_database(layout), *(f"nats{at}" for at in range(layout.buses)))


def _parts(layout):
    return (*REFAB, *_servers(layout), *_database(layout))  # PostgreSQL twice, since not every layout has it.


def _disks(layout):
    if not has_own_mounts():  # A limit on one process suits only those that write their own SQLite.
        return (*WORKERS, *("scheduler",) * (layout.database == "sqlite"))
    return ("scheduler", *WORKERS, *_database(layout), *("nats0",) * (layout.buses == 1))


FAULTS = {
    "kill": Fault(kill, _parts),
    "stop": Fault(stop, _parts),
    "kill-launchers": Fault(kill_launchers, lambda layout: WORKERS),
    "power-loss": Fault(lose_power, lambda layout: WORKERS),
    "failover": Fault(failover, lambda layout: SERVICES * len(_database(layout)), is_alone=True),
    "deposed-leader": Fault(deposed_leader, lambda layout: SERVICES * len(_database(layout)), is_alone=True),
    "database-restart": Fault(restart_database, _database),
    "bus-restart": Fault(restart_bus, lambda layout: ("nats",)),
    "bus-tail-lost": Fault(lose_bus_tail, lambda layout: ("nats",) * (layout.buses == 1)),
    "bus-store-lost": Fault(lose_bus_store, lambda layout: ("nats",)),
    "bus-node-lost": Fault(lose_bus_node, lambda layout: _servers(layout)[-3:] * (layout.buses == 3), is_alone=True),
    "worker-cut-off": Fault(cut_off_worker, lambda layout: WORKERS),
    "disk-full": Fault(fill_disk, _disks),
    "clock-step": Fault(
        step_clock, lambda layout: ("all", "all", "scheduler", "accelerator", *WORKERS, *_database(layout))
    ),
    "malformed-event": Fault(send_malformed, lambda layout: ("streams",)),
}
