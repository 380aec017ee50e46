"""One seed: its schedule, which depends on nothing else, and its run."""

import json
import random
import shutil
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from chaos.checker import RULES, check
from chaos.cluster import INTERRUPTED, ChaosCluster, Layout, Stuck
from chaos.faults import FAULTS
from chaos.load import Load
from chaos.record import gather, settle

LAYOUTS = [
    Layout("postgres", 1),
    Layout("sqlite", 1),
    Layout("postgres", 1),
    Layout("sqlite", 1),
    Layout("postgres", 3),
]
WEIGHTS = {
    "kill": 4,
    "stop": 3,
    "power-loss": 3,
    "disk-full": 2,
    "worker-cut-off": 2,
    "bus-node-lost": 4,
    "failover": 2,
    "deposed-leader": 3,
}
"""These faults are chosen more often, because they have many targets or few layouts allow them."""


class PlannedFault(NamedTuple):
    kind: str
    target: str
    seed: int


@dataclass
class Schedule:
    seed: int
    layout: Layout
    flow: str
    rounds: list[list[PlannedFault]]
    """The faults of a round overlap. The next begins as soon as a job starts or ends."""

    def __str__(self):
        rounds = (" + ".join(f"{fault.kind} {fault.target}" for fault in faults) for faults in self.rounds)
        return f"{self.layout}: {', '.join(rounds) or 'no faults'}"


@dataclass
class Result:
    schedule: Schedule
    complaints: dict = field(default_factory=dict)
    takeovers: list = field(default_factory=list)
    dropped_commits: list = field(default_factory=list)
    jobs: int = 0
    lost: int = 0
    loads: int = 0
    seconds: float = 0


def schedule_of(seed, kinds, rounds):
    chance = random.Random(seed)
    layouts = [layout for layout in LAYOUTS if any(FAULTS[kind].targets(layout) for kind in kinds)] or LAYOUTS
    layout = layouts[seed % len(layouts)]
    kinds = [kind for kind in kinds if FAULTS[kind].targets(layout)]

    def fault():
        (kind,) = chance.choices(kinds, [WEIGHTS.get(kind, 1) for kind in kinds])
        return PlannedFault(kind, chance.choice(FAULTS[kind].targets(layout)), chance.getrandbits(32))

    pairs = [(fault(), fault()) for _ in range(rounds if kinds else 0)]
    flow = chance.choice(["rebuild", "rebuild", "place-first"])
    return Schedule(seed, layout, flow, [list(pair) if _can_overlap(*pair) else [pair[0]] for pair in pairs])


def _can_overlap(one, other):
    is_alone = FAULTS[one.kind].is_alone or FAULTS[other.kind].is_alone
    return not is_alone and one.target.rstrip("012") != other.target.rstrip("012")


def run(schedule, folder, broken=None):
    if INTERRUPTED.is_set():
        raise KeyboardInterrupt
    result, began, injected = Result(schedule), time.monotonic(), []
    try:
        with ChaosCluster(folder, schedule.layout, schedule.flow, broken) as cluster:
            cluster.start()
            load = Load(cluster, random.Random(schedule.seed))
            try:
                with load:
                    _inject_faults(cluster, load, schedule, injected, result)
                settle(cluster, load)
            except Stuck as error:
                result.complaints["the cluster recovers"] = [str(error)]
            record = gather(cluster, load, injected)
            result.dropped_commits = cluster.dropped_commits
        # While jobs still run, the parts of a record do not agree, and only what has not ended is worth telling.
        result.complaints |= check(record, ["no accepted job is lost"] if result.complaints else RULES)
        _count(record, result)
        if result.complaints:
            (folder / "record.json").write_text(json.dumps(record))
    except KeyboardInterrupt:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    except Exception:
        result.complaints["the run completes"] = [traceback.format_exc()]
    result.seconds = time.monotonic() - began
    return result


def _inject_faults(cluster, load, schedule, injected, result):
    def inject(fault):
        chance = random.Random(fault.seed)
        cluster.pause(chance.uniform(0, 0.7))
        injected.append(fault[:2])
        _log(cluster, f"{fault.kind} {fault.target} begins")
        takeover = FAULTS[fault.kind].inject(cluster, fault.target, chance)
        _log(cluster, f"{fault.kind} {fault.target} is mended")
        return takeover

    for faults in schedule.rounds:
        before = load.witness.stat().st_size
        cluster.wait(lambda: load.witness.stat().st_size > before, "jobs to be running")  # noqa: B023
        with ThreadPoolExecutor() as pool:
            result.takeovers += filter(None, pool.map(inject, faults))


def _log(cluster, text):
    with (cluster.folder / "logs" / "faults.log").open("a") as log:
        print(time.strftime("%H:%M:%S", time.gmtime(now := time.time())) + f"{now % 1:.3f}"[1:], text, file=log)


def _count(record, result):
    result.jobs = len(record["jobs"])
    result.lost = sum(attempt["outcome"] == "lost" for job in record["jobs"].values() for attempt in job["attempts"])
    result.loads = sum(event["type"] == "device-reprogrammed" for event in record["events"])
