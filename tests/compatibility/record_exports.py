"""Records exports of simulated clusters with today's code, for `test_recorded_exports.py` to verify.

Record them before a change that must alter no decision, such as a renaming. Delete them when decisions are to change.
"""

import argparse
import copy
import gzip
import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from refab import Workflow
from refab_common.bus.wire import Numbering
from refab_common.contracts.policy import Policy
from refab_common.contracts.restoring import RESTORATION, Restoration
from refab_common.runtime.recording import Recorder
from refab_common.units import GIB
from refab_replay.files import sealed
from refab_simulator.machine import Behaviour
from support.fixtures import fpga
from support.in_memory.fault_simulation import FaultSimulation
from support.in_memory.memory_site import MemorySite
from support.in_memory.recording import RecordedCluster

FOLDER = Path(__file__).parent / "recorded"


def run_simulation(seed: int) -> RecordedCluster:
    """Arrays, gangs, loads, recalls, evictions and crashes. The seed also chooses the policy and the flow."""
    simulation = FaultSimulation(seed, RecordedCluster)
    simulation.take_random_actions()
    simulation.cluster.take_snapshots()
    simulation.take_random_actions()
    simulation.cluster.eager = True
    simulation.cluster.advance(30)
    return simulation.cluster


def evictions() -> RecordedCluster:
    cluster = RecordedCluster(policy=Policy.model_validate({"plugins": {"preemption": {"after": 0}}}))
    for node in ("n1", "n2"):
        cluster.add_node(node, cpus=2)
    short = cluster.submit(0.001, array="1-400")
    cluster.advance(0.05)
    for action in ("hold", "release"):
        cluster.change(action, short)
    cluster.advance(5)
    cluster.submit(50, array="1-4")
    cluster.advance(1)
    cluster.submit(5, gang=3, priority=5)
    cluster.advance(20)
    cluster.change_node("n1", taint=["hot:no-execute"])
    cluster.advance(500)
    return cluster


def workflows() -> RecordedCluster:
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=2, traits=["submit-side"])
    flow, service = Workflow("diamond"), cluster.workflows
    for name, parents in {"top": [], "left": ["top"], "right": ["top"], "bottom": ["left", "right"]}.items():
        flow.add(name, "true", parents=parents, folder="/", retries=1)
        service.behaviours[name] = Behaviour(2, 1 if name == "right" else 0)
    failing = service.submit(flow.describe())
    held, cancelled = service.submit(flow.describe(), hold=True), service.submit(flow.describe())
    cluster.advance(3)
    service.change("cancel", cancelled)
    cluster.restart("workflow")
    cluster.submit(1, after=f"ok:{held}")
    cluster.advance(60)
    service.behaviours["right"] = Behaviour(2)
    service.rescue(failing)
    service.change("release", held)
    cluster.advance(60)
    return cluster


def pools() -> RecordedCluster:
    cluster = RecordedCluster()
    site = MemorySite(cluster)
    site.add(max_workers=3, cpus=2)
    cluster.submit(40, array="1-12", time_limit=100)
    cluster.advance(30)
    (killed,), (drained,) = site.start(), site.start()
    cluster.advance(15)
    site.kill(killed)
    cluster.restart("provisioner")
    cluster.advance(60)
    site.drain(drained)
    site.start()
    cluster.advance(300)
    site.trouble = "error"
    site.add("static", workers=1)
    cluster.advance(300)
    return cluster


def staging() -> RecordedCluster:
    cluster = RecordedCluster()
    cluster.add_node("n1", cpus=2, disk="10G", labels={"conda": ""})
    for options in ({"conda": "ml"}, {"inputs": ["a"]}, {"outputs": ["b"]}, {"local": True}, {"disk_bytes": 6 * GIB}):
        cluster.submit(3, array="1-2", **options)
    cluster.advance(5)
    cluster.add_node("login", traits=["submit-side"], taints=["login"])
    cluster.advance(60)
    job = cluster.submit(sandbox=True, checkpoint_exit_code=85, retries=3)
    for code, outcome in ((85, "checkpointed"), (None, "lost"), (0, "missing-output")):
        cluster.finish(job, code, outcome)
        cluster.restart("worker:n1")
        cluster.advance(60)
    return cluster


def restores() -> RecordedCluster:
    """The services go back to a backup, while the worker goes on."""
    cluster = RecordedCluster()
    cluster.add_image("zip", {"gzip": 1})
    cluster.add_node("n1", cpus=3, devices=[fpga(load_time=1)])
    cluster.submit(100, functions={"gzip": 1})
    array = cluster.submit(10, array="1-6")
    cluster.advance(2)
    services = [part for part in cluster.parts.values() if not part.node]
    backup = {part.name: (part.core.snapshot(), copy.deepcopy(part.rows)) for part in services}
    cluster.submit(100, priority=1)
    cluster.advance(10)
    mark = {RESTORATION: {RESTORATION: Restoration(id="r1", seconds=10, next_job=5000).model_dump_json()}}
    for part in services:
        records, part.rows = backup[part.name]
        part.core = part.make()
        recorder = cluster.recorders[part.name] = Recorder(part.core, Numbering(f"{part.name}/2"))
        cluster._commit(part, *recorder.restore(cluster.now, records | mark, publish=True, away=0))
    cluster.advance(20)
    cluster.change("release", array)
    cluster.submit(1)
    cluster.advance(200)
    return cluster


SCENARIOS = {f"storm-{seed}": partial(run_simulation, seed) for seed in range(8)} | {
    scenario.__name__: scenario for scenario in (evictions, workflows, pools, staging, restores)
}


def record(name: str, folder: Path) -> Path:
    cluster = SCENARIOS[name]()
    cluster.take_snapshots()  # So that a replay compares the final records, too.
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(b"".join(sealed(cluster.stream)), mtime=0))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    folder = parser.parse_args().folder
    for name in SCENARIOS:
        print(f"Wrote {record(name, folder)}")
