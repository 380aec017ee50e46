"""Runs a workload through the services' own cores, in simulated time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import psutil

from refab_common.contracts.base import Reason
from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.jobs import JobSpec
from refab_devices.images import describe_image
from refab_jobfiles.workload import WorkloadJob
from refab_scheduler.domain.placement import Placement
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour, Execution, Loading
from refab_simulator.schedule import Load, Run

STALL_SECONDS = 86_400
"""Failing loads are retried for ever, so a simulation gives up once nothing has run for this long."""


@dataclass(frozen=True)
class History:
    loads: list[Load]
    runs: list[Run]
    never_started: dict[str, Reason]


def simulate(config: ClusterConfig, jobs: Sequence[WorkloadJob], placement: Placement | None = None) -> History:
    cluster = _build(config, placement)
    names: dict[str, str] = {}

    def submit(job: WorkloadJob) -> None:
        functions = {job.function: 1} if job.function else {}
        spec = JobSpec(command=("job",), folder="/", cpus=job.cpus, functions=functions, estimate=job.estimate)
        names[cluster.submit_spec(spec, Behaviour(job.runtime)).id] = job.id

    for job in jobs:
        cluster.later(job.submit, partial(submit, job))
    cluster.advance(max(job.submit for job in jobs))
    slowest_load = max((device.load_time for node in config.nodes for device in node.devices), default=0)
    patience, started = max(job.runtime for job in jobs) + slowest_load + STALL_SECONDS, -1
    while started < (started := len(cluster.executions)):
        cluster.advance(patience)

    ran = {execution.job for execution in cluster.executions}
    return History(
        loads=[_load(loading) for loading in cluster.loads],
        runs=[_run(names[execution.job], execution) for execution in cluster.executions],
        never_started=_reasons(cluster, {job: name for job, name in names.items() if job not in ran}),
    )


def _build(config: ClusterConfig, placement: Placement | None) -> MemoryCluster:
    cluster = MemoryCluster(checked=False, placement=placement)
    for image in map(describe_image, config.images):
        cluster.add_image(image.name, image.functions, image.type)
    for node in config.nodes:
        cpus = len(os.sched_getaffinity(0)) if node.cpus is None else node.cpus
        memory = node.memory or psutil.virtual_memory().total
        cluster.add_node(node.name, cpus, f"{memory}b", devices=node.devices, labels=node.labels)
    return cluster


def _reasons(cluster: MemoryCluster, names: dict[str, str]) -> dict[str, Reason]:
    views = cluster.views
    return {name: reason for job, name in names.items() if (reason := views.job(job).reason)}


def _load(loading: Loading) -> Load:
    where = loading.region
    return Load(where.node, where.device, where.index, loading.image, loading.start, loading.end, loading.failed)


def _run(name: str, execution: Execution) -> Run:
    allocation = execution.allocation
    device, region = next(((held.device, held.region) for held in allocation.instances), (None, None))
    gpus = tuple(int(part.gpu.removeprefix("gpu")) for part in allocation.gpus)
    assert execution.end is not None, "the simulation outlasts every job that it starts"
    return Run(name, allocation.node, device, region, gpus, execution.start, execution.end)
