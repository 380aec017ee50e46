"""Runs one workload under one policy, either in simulated time or by filling the cluster.

To *fill* the cluster is to offer it the jobs one by one, let none end, and drop those that do not fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_jobfiles.traces.workload import WorkloadJob
from refab_simulator.fill import FIRST_SEED, FillSummary, fill, shuffled, summarise_fills
from refab_simulator.simulation import History, count_gpus, simulate
from refab_simulator.summary import Summary, summarise


@dataclass(frozen=True)
class Filling:
    """The options of `--fill`. With none set, the jobs are offered once, in the order given."""

    demand: float | None = None
    """How much the jobs should ask for in total, in percent of the cluster's GPUs."""
    first_seed: int | None = None
    shuffles: int | None = None

    @property
    def seeds(self) -> Sequence[int | None]:
        first = FIRST_SEED if self.first_seed is None else self.first_seed
        return [None] if self == Filling() else range(first, first + (self.shuffles or 1))


@dataclass(frozen=True)
class Trial:
    """The result of one policy on the workload."""

    policy: str
    histories: list[History]
    """Only a fill with several seeds has more than one."""
    summary: Summary | FillSummary


def run_trial(
    name: str,
    policy: Policy,
    config: ClusterConfig,
    jobs: Sequence[WorkloadJob],
    filling: Filling | None = None,
    progress: Callable[[str], None] | None = None,
) -> Trial:
    histories = {}
    for seed in filling.seeds if filling else [None]:
        if progress:
            progress(f"simulating {name}" + ("" if seed is None else f" with seed {seed}"))
        if filling is None:
            history = simulate(config, jobs, policy)
            return Trial(name, [history], summarise(history))
        gpus = filling.demand and count_gpus(config.nodes) * filling.demand / 100
        histories[seed] = fill(config, jobs if seed is None else shuffled(jobs, seed, gpus), policy)
    return Trial(name, list(histories.values()), summarise_fills(histories))
