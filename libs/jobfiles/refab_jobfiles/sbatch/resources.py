"""Works out from a batch script's options how many nodes and tasks its job has, and what it needs on each node."""

import os
import re
from math import ceil
from typing import Any

from refab_common.errors import BadInput
from refab_common.units import parse_size, plural
from refab_jobfiles.sbatch.options import SbatchOptions
from refab_jobfiles.sbatch.values import names_storage, parse_count, parse_gpus, parse_node_range, split_resources

MOST_NODES = 1024
"""The limit on a gang's members."""


class ResourceReader:
    """The reader of a script's options about nodes, tasks, CPUs, GPUs and memory.

    It sets the spec's `fields`. The scheduler later derives the SLURM_ variables from those, so that they follow an
    override such as `refab submit --cpus 1`. `listed_nodes` is the number of hosts in `--nodelist`.
    """

    def __init__(self, options: SbatchOptions, fields: dict[str, Any], listed_nodes: int) -> None:
        self._options = options
        self._fields = fields
        self._listed_nodes = listed_nodes
        self._cpus_per_task = options.get("cpus-per-task", parse_count) or None
        self._gpus_per_task = options.get("gpus-per-task", self._gpus) or None
        options.get("tres-per-task", self._read_resources_per_task)
        self._tasks_per_node = options.get("ntasks-per-node", parse_count) or None
        self._tasks_per_gpu = options.get("ntasks-per-gpu", parse_count) or None
        self._gpus_per_node = self._read_gpus_per_node()
        self._total_gpus = options.get("gpus", self._gpus) or 0

    def read(self) -> dict[str, str]:
        """Sets the fields, and returns the variables that the job needs for its steps."""
        options = self._options
        count = options.get("ntasks", parse_count) or self._tasks_implied_by_gpus()
        is_count_given = bool(count or self._tasks_per_node or self._tasks_on(self._gpus_per_node))
        nodes, most_nodes = self._nodes(count)
        gpus = self._gpus_per_node or ceil(self._total_gpus / nodes)
        count = count or nodes * (self._tasks_per_node or self._tasks_on(gpus) or 1)
        share = ceil(count / nodes)
        gpus = max(gpus, share * (self._gpus_per_task or 0))
        if self._tasks_per_gpu and "ntasks" in options.given:
            gpus = gpus or ceil(share / self._tasks_per_gpu)
        cpus_per_gpu = options.get("cpus-per-gpu", parse_count) or 0
        least_cpus = options.get("mincpus", parse_count) or 0
        cpus = max(gpus * cpus_per_gpu, share * (self._cpus_per_task or 1), least_cpus)
        if least_cpus or (cpus_per_gpu and self._gpus_per_node):
            most_nodes = nodes  # Each further node would need as many CPUs as the first.
        most_nodes = min(most_nodes, count)
        tasks = {
            "count": count,
            "is_count_default": not is_count_given,
            "nodes": nodes,
            "most_nodes": most_nodes,
            "per_node": self._tasks_per_node,
            "cpus_per_task": self._cpus_per_task,
            "gpus_per_task": self._gpus_per_task,
            "tasks_per_gpu": self._tasks_per_gpu,
            "gpus_are_per_node": bool(self._gpus_per_node or not gpus),
            "memory_per": self._read_memory(cpus, gpus),
            # With a value such as `user`, Slurm only keeps some other jobs away, and adds nothing to this one.
            "named_gpus": gpus if options.get("exclusive", str) == "" else None,
        }
        self._fields |= {"cpus": cpus, "gpus": gpus, "tasks": tasks, "gang": nodes if nodes > 1 else None}
        defaults_of_srun = {
            "SLURM_DISTRIBUTION": "distribution",
            "SLURM_GPU_BIND": "gpu-bind",
            "SLURM_OPEN_MODE": "open-mode",
        }
        variables = {name: value for name, option in defaults_of_srun.items() if (value := options.get(option, str))}
        if most_nodes > 1:
            # It is in the job's environment, because only the owner and the workers can read that.
            variables["REFAB_STEP_SECRET"] = os.urandom(32).hex()
        return variables

    def _read_gpus_per_node(self) -> int:
        options = self._options
        in_gres, per_node = options.get("gres", self._gres), options.get("gpus-per-node", self._gpus)
        if in_gres and per_node and in_gres != per_node:
            raise options.place("gpus-per-node").error(
                f"--gpus-per-node: --gres asks for {in_gres}; remove one of them"
            )
        return in_gres or per_node or 0

    def _tasks_on(self, gpus: int) -> int:
        """How many tasks that many GPUs stand for, or 0 if the script does not tie tasks to GPUs."""
        return gpus // self._gpus_per_task if self._gpus_per_task else gpus * (self._tasks_per_gpu or 0)

    def _tasks_implied_by_gpus(self) -> int:
        return 0 if self._tasks_per_node else self._tasks_on(self._total_gpus)

    def _nodes(self, count: int) -> tuple[int, int]:
        """Returns the least and the most nodes for `count` tasks, which is 0 if the script leaves that open."""
        options = self._options
        given = options.get("nodes", parse_node_range)
        least, most = given or (1, MOST_NODES)
        cause = "nodes"
        if not given and self._listed_nodes > 1 and not self._fields["array"]:
            least = min(self._listed_nodes, count or MOST_NODES)
            cause = "nodefile" if "nodefile" in options.given else "nodelist"
        if not given and self._gpus_per_node and self._total_gpus > self._gpus_per_node * least:
            least = ceil(self._total_gpus / self._gpus_per_node)
            cause = "gpus"
        if count and self._tasks_per_node and count > least * self._tasks_per_node:
            least = ceil(count / self._tasks_per_node)
            cause = "ntasks"
        if count and count < least:
            options.warn(cause, f"{plural(count, 'task')} cannot use {least} nodes, so the job gets {count}")
            least = count
        problem = None
        if least > min(most, MOST_NODES):
            problem = f"the job needs {least} nodes, and may have at most {min(most, MOST_NODES)}"
        elif least > 1 and self._fields["array"]:
            problem = "a job on several nodes cannot be an array; submit one job for each index"
        elif 0 < self._listed_nodes < least:
            problem = f"the job needs {least} nodes, so --nodelist must name at least that many"
        if problem:
            raise options.place(cause).error(f"--{cause}: {problem}")
        # Without a number of tasks, each node brings its own tasks, so more nodes would not make the shares smaller.
        return least, min(most, self._listed_nodes or MOST_NODES, MOST_NODES) if count else least

    def _read_memory(self, cpus: int, gpus: int) -> str:
        """Sets the memory of each node, and returns what the script has given it for."""
        options = self._options
        per_node = options.get("mem", parse_size)
        if per_node == 0:
            self._fields["exclusive"] = True  # A job with all of a node's memory leaves no room for any other.
        sizes = {
            "node": per_node,
            "cpu": cpus * (options.get("mem-per-cpu", parse_size) or 0),
            "gpu": gpus * (options.get("mem-per-gpu", parse_size) or 0),
        }
        unit = next((unit for unit, size in sizes.items() if size), "default")
        self._fields["memory_bytes"] = sizes.get(unit)
        for other in ("cpu", "gpu"):
            if sizes[other] and other != unit:
                options.warn(
                    f"mem-per-{other}", f"it is ignored, because the script gives the memory of each {unit} too"
                )
        return unit

    def _gpus(self, text: str) -> int:
        """Returns the count in `[MODEL:]COUNT`, and sets the job's GPU model."""
        model, count = parse_gpus(text)
        if count and model and (other := self._fields.setdefault("gpu_model", model)) != model:
            raise BadInput(f"a job's GPUs are all of one model; ask for either {other} or {model}")
        return count

    def _gres(self, text: str) -> int:
        """Returns the number of GPUs in `--gres` (generic resources), and sets the FPGA functions that it names."""
        gpus = 0
        for name, rest in split_resources(text):
            if name == "gpu":
                gpus += self._gpus(rest or "1")
            elif name == "fpga" and re.fullmatch(r"[A-Za-z]\w*(:[0-9]{1,9})?", rest):
                function, _, count = rest.partition(":")
                self._fields.setdefault("functions", {})[function] = int(count or 1)
            elif name == "none" or rest == "0":
                continue
            elif names_storage(name):
                self._options.warn("gres", f"{name} is ignored; the job's $TMPDIR has whatever room its node has left")
            else:
                raise BadInput(f"no node has {name}{rest and ':'}{rest}; a job can ask for gpu and fpga:FUNCTION")
        return gpus

    def _read_resources_per_task(self, text: str) -> None:
        for name, rest in split_resources(text):
            if name == "cpu":
                self._cpus_per_task = parse_count(rest) or None
            elif name == "gpu":
                self._gpus_per_task = self._gpus(rest or "1") or None
            else:
                raise BadInput(f"a task can ask for cpu and gres/gpu, but not for {name}")
