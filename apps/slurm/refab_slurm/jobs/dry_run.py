"""`sbatch --test-only`, which checks a job against the cluster's nodes. Unlike the rest, it imports the contracts."""

import sys
import time
from pathlib import Path

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.matching import Selector
from refab_jobfiles.context import SourceLine
from refab_jobfiles.described import validated_spec
from refab_jobfiles.sbatch.script import BatchJob
from refab_slurm.formats.values import compress_hosts, format_moment
from refab_slurm.gateway import Gateway
from refab_slurm.nodes import SlurmNode, list_nodes
from refab_slurm.site import Site


def check_job(path: Path, job: BatchJob) -> int:
    """Prints where the job could run. The start is now if those nodes have room, and unknown if they do not."""
    spec = validated_spec(SourceLine(path, 1), job.fields, job.places)
    gateway = Gateway()
    count = spec.gang or 1
    partitions = Site(gateway).check_names(job.fields.get("slurm_names") or {})
    allowed = [node for node in list_nodes(gateway) if any(one.has_node(node.json) for one in partitions)]
    suitable = [node for node in allowed if _fits(spec, node, when_empty=True)]
    if len(suitable) < count:
        print("allocation failure: Requested node configuration is not available", file=sys.stderr)
        return 1
    free = [node for node in suitable if _fits(spec, node, when_empty=False)]
    can_start = len(free) >= count and not (spec.after or spec.hold)
    start = format_moment(max(time.time(), spec.begin or 0) if can_start else None, "Unknown")
    chosen = (free if can_start else suitable)[:count]
    nodes = compress_hosts(node.name for node in chosen)
    partition = next(one.name for one in partitions if one.has_node(chosen[0].json))
    where = f"using {spec.cpus * count:g} processors on nodes {nodes} in partition {partition}"
    print(f"sbatch: Job 0 to start at {start} {where}", file=sys.stderr)
    return 0


def _fits(spec: JobSpec, node: SlurmNode, when_empty: bool) -> bool:
    if not when_empty and (node.is_down or node.is_drained):
        return False
    needs = {"cpus": spec.cpus, "memory_bytes": spec.memory_bytes, "gpus": spec.gpus}
    has_room = all(
        node.json[name]["total"] - (0 if when_empty else node.json[name]["used"]) >= amount
        for name, amount in needs.items()
    )
    return has_room and all(Selector.parse(one).selects(node.name, node.json["labels"]) for one in spec.require)
