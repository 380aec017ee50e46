"""Derives the SLURM_ variables of a batch script from its job and its allocation, so that they follow any change."""

import json
from math import ceil

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.slurm_names import SlurmNames
from refab_common.contracts.resources import Allocation, Node
from refab_common.slurm.defaults import DEFAULT_PARTITION, DEFAULT_QOS
from refab_common.slurm.lists import format_node_counts
from refab_common.units import MIB
from refab_scheduler.domain.model.jobs import JobRecord, Submission

YEAR = 365 * 86400
"""Slurm puts the end of a job without a time limit this many seconds ahead."""


def script_variables(
    submission: Submission, job: JobRecord, allocation: Allocation, node: Node, now: float
) -> dict[str, str]:
    """Returns the variables for the job's next attempt, or none if the job is not a batch script."""
    if not submission.spec.tasks:
        return {}
    spec = submission.spec_of(job.index)
    variables = {
        "JOB_NAME": None if submission.workflow else spec.name,  # A workflow names the job after its node.
        "JOB_RESERVATION": spec.reservation,
        "JOB_START_TIME": str(int(now)),
        "JOB_END_TIME": int(now + (spec.time_limit_from(now) or YEAR)),
        "RESTART_COUNT": job.attempt_count,
    }
    of_job = {f"SLURM_{name}": str(value) for name, value in variables.items() if value}
    return of_job | task_variables(spec, submission.namespace, job.index, allocation, node)


def task_variables(spec: JobSpec, namespace: str, index: int, allocation: Allocation, node: Node) -> dict[str, str]:
    """Returns the variables for the job with this index, which on several nodes is the position of its node.

    On several nodes, the step daemon then adds the variables that describe all of them, such as SLURM_JOB_NODELIST.
    """
    if not (tasks := spec.tasks):
        return {}
    position = index if spec.spans_nodes else 0
    cpus = ceil(allocation.cpus)
    gpus = len(allocation.gpus)
    allocated = {part.gpu for part in allocation.gpus}
    # An override such as `--cpus 1` changes the job's resources, and each task gets its share of those.
    cpus_per_task = tasks.cpus_per_task and max(1, int(spec.cpus // tasks.largest_share))
    gpus_per_task = tasks.gpus_per_task and min(tasks.gpus_per_task, gpus)
    memory_units = {"cpu": cpus, "gpu": max(1, gpus)}.get(tasks.memory_per, 1)
    named_gpus = gpus if tasks.named_gpus is None else min(tasks.named_gpus, gpus)
    # Programs such as Lightning take SLURM_NTASKS for a sign that `srun` has started them.
    task_count = None if tasks.is_count_default else tasks.count
    names = spec.slurm_names or SlurmNames()
    partitions = [one for one in names.partitions if one.has_node(node.name, node.labels)] or names.partitions
    variables = {
        "JOB_PARTITION": partitions[0].name if partitions else DEFAULT_PARTITION,
        "JOB_ACCOUNT": names.account or namespace,
        "JOB_QOS": names.qos or DEFAULT_QOS,
        "JOB_NUM_NODES": tasks.nodes,
        "NNODES": tasks.nodes,
        "NTASKS": task_count,
        "NPROCS": task_count,
        "NTASKS_PER_NODE": tasks.per_node,
        "NTASKS_PER_GPU": tasks.tasks_per_gpu,
        "TASKS_PER_NODE": format_node_counts(map(tasks.share_of, range(tasks.nodes))),
        "CPUS_PER_TASK": cpus_per_task,
        "CPUS_ON_NODE": cpus,
        "JOB_CPUS_PER_NODE": cpus,
        f"MEM_PER_{tasks.memory_per.upper()}": allocation.memory_bytes // memory_units // MIB,
        "GPUS": named_gpus * tasks.nodes,
        "GPUS_ON_NODE": gpus,
        "GPUS_PER_NODE": named_gpus,
        "GPUS_PER_TASK": gpus_per_task,
        "JOB_GPUS": ",".join(str(at) for at, gpu in enumerate(node.gpus) if gpu.name in allocated),
    }
    # `srun` reads this one, because scripts and tools change or remove the SLURM_ variables.
    for_srun = {
        "position": position,
        "nodes": tasks.nodes,
        "tasks": tasks.share_of(position),
        "cpus": cpus,
        "cpus_per_task": cpus_per_task,
        "gpus_per_task": gpus_per_task,
        "tasks_per_gpu": tasks.tasks_per_gpu,
        "address": node.address or node.name,
    }
    result = {f"SLURM_{name}": str(value) for name, value in variables.items() if value}
    result |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"), "0")
    return result | {"REFAB_TASKS": json.dumps(for_srun, separators=(",", ":"))}
