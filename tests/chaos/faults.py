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

from chaos.disks import filled, has_own_mounts
from chaos.lab import NODES, SERVICES
from chaos.malformed import publish_malformed
from chaos.parts import RefabPart

WORKERS = tuple(f"worker:{node}" for node in NODES)
REFAB = (*SERVICES, "gateway", *WORKERS)
CLOCK_STEPS = (-7200, -600, -5, 5, 300)
"""A seed's steps forward stay short of the hour for which a submit's key is good."""


class Fault(NamedTuple):
    strike: Callable
    targets: Callable
    """Those that a layout has, if any."""
    is_alone: bool = False
    """No other fault is struck at the same time."""


class Takeover(NamedTuple):
    service: str
    signal: str
    seconds: float
    starved: float
    """The seconds of those in which the standby, or the one who asked, was waiting for a CPU."""


def kill(lab, target, chance):
    with lab.leader(target).dead():
        lab.pause(chance.uniform(0, 1))


def stop(lab, target, chance):
    with lab.leader(target).stopped():
        lab.pause(chance.choice([0.5, 2, 4]))


def kill_launchers(lab, target, chance):
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(lab.leader(target).pid).children():
            with suppress(psutil.NoSuchProcess):
                if "launcher" in " ".join(child.cmdline()):
                    child.kill()


def failover(lab, target, chance):
    return _take_over(lab, target, signal.SIGKILL)


def deposed_leader(lab, target, chance):
    return _take_over(lab, target, signal.SIGSTOP)


def _take_over(lab, service, number):
    """Timed as a user sees it: from the signal until a request through the gateway is answered."""
    lab.await_health()
    roles = lab.wait(lambda: len(roles := lab.roles(service)) == 2 and roles, f"a standby for the {service}")
    leader, waiters = roles["leads"], (roles["standing by"].pid, "thread-self")
    began, starved = time.monotonic(), _waited_for_cpu(waiters)
    with leader.dead() if number == signal.SIGKILL else leader.stopped():
        lab.pause(0.05)  # For the signal to arrive.
        lab.insist(lambda: lab.client.set_aside(service), f"the standby {service} to take over")
        takeover = Takeover(service, number.name, time.monotonic() - began, _waited_for_cpu(waiters) - starved)
        lab.pause(0.5)  # The new leader's state moves on from the old one's.
    return takeover


def _waited_for_cpu(processes):
    with suppress(OSError):
        return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) for pid in processes) / 1e9
    return 0


def restart_database(lab, target, chance):
    (server,) = lab.copies("postgres")
    server.shut_down()
    lab.pause(chance.uniform(0, 1))
    server.start()


def restart_bus(lab, target, chance, meanwhile=lambda: None):
    with ExitStack() as down:
        for server in lab.buses:
            down.enter_context(server.dead())
        meanwhile()
        lab.pause(chance.uniform(0, 1))


def lose_bus_tail(lab, target, chance):
    (server,) = lab.buses
    store, copy = server.disk / server.name, server.disk / "earlier"
    with server.stopped():
        shutil.copytree(store, copy)
    lab.pause(chance.uniform(0.3, 2))
    restart_bus(lab, target, chance, lambda: (shutil.rmtree(store), copy.rename(store)))


def lose_bus_store(lab, target, chance):
    restart_bus(lab, target, chance, lambda: [shutil.rmtree(server.disk / server.name) for server in lab.buses])


def lose_bus_node(lab, target, chance):
    """It dies, or falls silent as a machine does. It comes back once the other two have run a job without it."""
    server = lab.leader(target)
    with chance.choice([server.dead, server.stopped])():
        lab.await_health()
        _await_progress(lab)


def _await_progress(lab):
    def succeeded():
        return lab.insist(lab.client.status, "the status").jobs["succeeded"]

    before = succeeded()
    lab.wait(lambda: succeeded() > before, "a job to succeed")


def cut_off_worker(lab, target, chance):
    """Until its jobs have been given up, and have had the time to run elsewhere."""
    node, how = target.removeprefix("worker:"), chance.choice(["stall", "cut"])
    for link in lab.links[node]:
        getattr(link, how)()
    lab.wait(lambda: (node, "unreachable") in [(one.name, one.state) for one in lab.client.nodes()], "its silence")
    lab.pause(chance.uniform(1, 3))
    for link in lab.links[node]:
        link.mend()


def fill_disk(lab, target, chance):
    part, seconds = lab.leader(target), chance.uniform(1, 3)
    if not has_own_mounts():
        with suppress(ProcessLookupError):
            before = resource.prlimit(pid := part.pid, resource.RLIMIT_FSIZE)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, before[1]))
            lab.pause(seconds)
            resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
        return
    with filled(part.disk) as shrink:
        for _ in range(20):
            shrink()
            lab.pause(seconds / 20)
    if part in lab.buses:  # NATS turns JetStream off for good when a write fails.
        restart_bus(lab, target, chance)


def step_clock(lab, target, chance):
    """It stays off for the rest of the seed."""
    seconds = chance.choice(CLOCK_STEPS)
    if target == "postgres":
        with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            asyncio.run(_step_database_clock(lab, seconds))
        return
    for part in lab.parts if target == "all" else [lab.leader(target)]:
        if isinstance(part, RefabPart):
            part.step_clock(seconds)
    lab.pause(1)


async def _step_database_clock(lab, seconds):
    """Only the leases read that clock, so moving them the other way is the same."""
    for service in SERVICES:
        connection = await asyncpg.connect(lab.database_url.replace("{service}", service), timeout=10)
        try:
            await connection.execute("UPDATE source SET lease_until = lease_until - $1", float(seconds), timeout=10)
        finally:
            connection.terminate()


def send_malformed(lab, target, chance):
    lab.insist(lambda: publish_malformed(lab.bus_settings, chance), "the bus to take malformed messages")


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
