"""The part of its machine that a worker was really given: the least of what the kernel and a batch system say."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from refab_common.units import MIB
from refab_worker.isolation.cgroups import UNIFIED, own_cgroup


def given_cpus() -> float:
    limits: list[float] = [len(os.sched_getaffinity(0)), *_variable("SLURM_CPUS_ON_NODE"), *_machine_ad("Cpus")]
    for words in (*_cgroup_limits(UNIFIED, "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")):
        limits.append(max(0.001, round(words[0] / words[1], 3)))
    return min(limits)


def given_memory() -> int:
    per_cpu = [each * cpus for each in _variable("SLURM_MEM_PER_CPU") for cpus in _variable("SLURM_CPUS_ON_NODE")]
    granted = (*(_variable("SLURM_MEM_PER_NODE") or per_cpu), *_machine_ad("Memory"))
    cgroups = (*_cgroup_limits(UNIFIED, "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *(mib * MIB for mib in granted), *(words[0] for words in cgroups)])


def given_end() -> float | None:
    """Slurm says so from version 23.02 on."""
    return min(_variable("SLURM_JOB_END_TIME"), default=None)


def hide_ungranted_gpus() -> None:
    """Slurm and HTCondor name the GPUs that they grant, and do not always keep a job from the others."""
    if "SLURM_JOB_ID" in os.environ or "_CONDOR_MACHINE_AD" in os.environ:
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


def _variable(name: str) -> list[int]:
    """To Slurm, 0 is all that there is."""
    value = os.environ.get(name, "")
    return [int(value)] if re.fullmatch("[1-9][0-9]*", value) else []


def _machine_ad(attribute: str) -> list[int]:
    """HTCondor describes the job's slot in a file."""
    with suppress(KeyError, OSError):
        ad = Path(os.environ["_CONDOR_MACHINE_AD"]).read_text(errors="replace")
        return [int(value) for value in re.findall(rf"^{attribute} = ([1-9][0-9]*)$", ad, re.MULTILINE | re.IGNORECASE)]
    return []


def _cgroup_limits(hierarchy: str, *files: str) -> Iterator[list[int]]:
    """Those of its cgroup and of all above it. No limit reads `max`, or -1."""
    if own := own_cgroup(hierarchy):
        for folder in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):
                numbers = [int(word) for file in files for word in (folder / file).read_text().split()]
                if min(numbers) > 0:
                    yield numbers
