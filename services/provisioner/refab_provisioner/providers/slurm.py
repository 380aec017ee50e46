"""A provider that submits pilots as Slurm jobs. Each option is a long option of sbatch, such as `partition`."""

import os
import re
import shlex
from math import ceil

from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_provisioner.provider import Listing, Provider, Request, run

RESERVED_OPTIONS = ("job-name", "nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "time", "mem", "output", "error")
"""Refab sets these options itself."""
UNTRACKABLE = ("array", "wrap", "wait", "clusters", "cluster", "requeue", "test-only")
"""With these options, Refab could not follow a pilot as one job."""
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
    """The provider that uses Slurm's commands. It finds its pilots by their job names."""

    programs = ("sbatch", "squeue", "scancel")
    spans_nodes = True
    tells_size = True

    def check(self) -> None:
        for key in self.pool.options:
            if not re.fullmatch(r"[a-z][a-z-]+", key):
                raise BadInput(f"{key!r} is not one of sbatch's long options; write it like partition=short")
            if key in (*RESERVED_OPTIONS, *UNTRACKABLE):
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
        srun = ""
        if request.nodes > 1:  # With these options, one worker's end does not end the others.
            srun = f"srun --cpus-per-task={pool.cpus} --kill-on-bad-exit=0 --wait=0 "
        run("sbatch", *words, stdin=f"#!/bin/sh\nexec {srun}sh {shlex.quote(str(request.script))}\n")

    def list(self) -> Listing:
        listing: Listing = {}
        output = run("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%T %j")
        for line in output.splitlines():
            state, _, name = line.partition(" ")
            listing[name] = ("queued" if state in QUEUED else "ended" if state in ENDED else "running", state)
        return listing

    def cancel(self, name: str) -> None:
        run("scancel", f"--user={os.getuid()}", f"--name={name}")
