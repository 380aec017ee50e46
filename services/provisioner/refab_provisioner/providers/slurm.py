"""Pilots as Slurm jobs. Each option is one of sbatch's long ones, such as `partition` or `account`."""

import os
import re
import shlex
from math import ceil

from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_provisioner.provider import Listing, Provider, Request, run

OURS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "time", "mem", "output", "error")
UNTRACKABLE = ("array", "wrap", "wait", "clusters", "cluster", "requeue", "test-only")
QUEUED = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
ENDED = (
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
)


class SlurmProvider(Provider):
    programs, spans_nodes, tells_size = ("sbatch", "squeue", "scancel"), True, True

    def check(self) -> None:
        for key in self.pool.options:
            if not re.fullmatch(r"[a-z][a-z-]+", key):
                raise BadInput(f"{key!r} is not one of sbatch's long options; write it like partition=short")
            if key in (*OURS, *UNTRACKABLE):
                raise BadInput(f"a pool cannot set sbatch's --{key}; `refab pools add --help` shows what it can")

    def submit(self, request: Request) -> None:
        pool = self.pool
        options = {
            "job-name": request.name,
            "nodes": request.nodes,
            "ntasks-per-node": 1,
            "cpus-per-task": pool.cpus,
            "mem": f"{ceil(pool.memory / MIB)}M",
            "time": ceil(request.walltime / 60),
            "output": str(request.log).replace("%", "%%"),
            "open-mode": "append",
            "chdir": request.log.parent,
            "no-requeue": "",
        }
        if pool.gpus and not pool.options.keys() & {"gres", "gpus-per-node"}:
            options["gres"] = f"gpu:{pool.gpus}"
        words = [f"--{key}={value}" if value else f"--{key}" for key, value in (options | pool.options).items()]
        # One worker's end must not take the others with it.
        srun = f"srun --cpus-per-task={pool.cpus} --kill-on-bad-exit=0 --wait=0 " * (request.nodes > 1)
        run("sbatch", *words, stdin=f"#!/bin/sh\nexec {srun}sh {shlex.quote(str(request.script))}\n")

    def list(self) -> Listing:
        listing: Listing = {}
        for line in run("squeue", "--noheader", "--all", "--states=all", _me(), "--format=%T %j").splitlines():
            state, _, name = line.partition(" ")
            listing[name] = ("queued" if state in QUEUED else "ended" if state in ENDED else "running", state)
        return listing

    def cancel(self, name: str) -> None:
        run("scancel", _me(), f"--name={name}")


def _me() -> str:
    return f"--user={os.getuid()}"
