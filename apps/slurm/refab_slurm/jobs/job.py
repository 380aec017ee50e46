"""Defines `SlurmJob`, from which `squeue`, `sacct` and `scontrol` take what they show of a job."""

import math
import os
import time
from collections import defaultdict

from refab_common.indexes import Indexes
from refab_slurm.formats.values import compress_hosts, format_memory, seconds_since_1970
from refab_slurm.gateway import Json, unix_id_of
from refab_slurm.jobs.states import ENDED_IN_REFAB, slurm_reason, slurm_state
from refab_slurm.site import Site

NO_INDEX = 4294967294
"""Slurm puts this for `%a` in the file names of an array's jobs that have not started."""

_DEPENDENCIES = {"started": "after", "ok": "afterok", "failed": "afternotok", "any": "afterany", "each": "aftercorr"}


class SlurmJob:
    """One of the gateway's jobs in Slurm's terms. It can also stand for several jobs of an array that all wait."""

    def __init__(self, job: Json, site: Site, indexes: Indexes | None = None) -> None:
        self.json = job
        self.site = site
        self.spec: Json = job["spec"]
        self.tasks: Json = self.spec.get("tasks") or {}
        number, _, index = job["id"].partition(".")
        self.number = int(number)
        self.indexes = indexes or (Indexes.one(int(index)) if index else Indexes())
        """It is empty outside an array."""
        self.reason_code: str = (job["reason"] or {}).get("code", "")
        self.message: str = (job["reason"] or {}).get("message", "")
        self.state = slurm_state(job["state"], self.reason_code)
        self.reason = slurm_reason(job["state"], self.reason_code)
        self.attempt: Json = job["attempts"][-1] if job["attempts"] and self.state != "PENDING" else {}
        """The attempt that runs now or that ended the job. It is empty if there is none."""
        self.expected_start: float | None = self.spec.get("begin") and seconds_since_1970(self.spec["begin"])

    @property
    def is_folded(self) -> bool:
        return len(self.indexes) > 1

    @property
    def has_ended(self) -> bool:
        return self.json["state"] in ENDED_IN_REFAB

    @property
    def throttle(self) -> str:
        return str(self.spec.get("array") or "").partition("%")[2]

    @property
    def index_text(self) -> str:
        return f"{self.indexes}%{self.throttle}" if self.throttle and self.is_folded else str(self.indexes)

    @property
    def id(self) -> str:
        """It is like `42`, `42_7` or `42_[3-9%2]`."""
        if self.is_folded:
            return f"{self.number}_[{self.index_text}]"
        return f"{self.number}_{self.indexes}" if self.indexes else str(self.number)

    @property
    def raw_id(self) -> int:
        return self.number if self.is_folded else self.json.get("slurm_id") or self.number

    @property
    def name(self) -> str:
        return str(self.json["name"])

    @property
    def user(self) -> str:
        return str(self.json["owner"])

    @property
    def user_id(self) -> int | None:
        return unix_id_of(self.json["unix_user"] or self.user)

    @property
    def partitions(self) -> list[str]:
        return self.site.partitions_of(self.json, self.attempt.get("node"))

    @property
    def partition(self) -> str:
        return ",".join(self.partitions)

    @property
    def qos(self) -> str:
        return self.site.qos_of(self.json)

    @property
    def account(self) -> str:
        return self.site.account_of(self.json)

    @property
    def priority(self) -> int:
        return int(self.spec["priority"])

    @property
    def submit_time(self) -> float:
        return seconds_since_1970(self.json["submitted_at"]) or 0

    @property
    def start_time(self) -> float | None:
        return seconds_since_1970(self.attempt.get("started_at"))

    @property
    def end_time(self) -> float | None:
        """It is None until the job has ended, and for a job that was cancelled before it started."""
        return seconds_since_1970(self.attempt.get("ended_at"))

    @property
    def shown_start(self) -> float | None:
        """When it started or, while it waits, when it is expected to."""
        return self.expected_start if self.state == "PENDING" else self.start_time

    @property
    def expected_end(self) -> float | None:
        start = self.shown_start
        return self.end_time or (start + self.time_limit if start and self.time_limit else None)

    @property
    def elapsed(self) -> float:
        return max(0, (self.end_time or time.time()) - self.start_time) if self.start_time else 0

    @property
    def time_limit(self) -> float | None:
        limit: float | None = self.spec["time_limit"]
        return limit

    @property
    def time_left(self) -> float | None:
        return self.time_limit and max(0, self.time_limit - int(self.elapsed))

    @property
    def restarts(self) -> int:
        return int(self.json["earlier_attempts"] + len(self.json["attempts"]) - bool(self.attempt))

    @property
    def exit_status(self) -> tuple[int, int]:
        """The exit code and the signal. Tools take 0:0 for success unless the state says otherwise."""
        code = self.json["exit_code"] or 0
        if self.state == "OUT_OF_MEMORY":
            return 0, 125
        if self.state != "FAILED":
            return 0, 0
        return (0, code - 128) if self.reason_code == "signal" else (code or 1, 0)

    @property
    def nodes(self) -> list[str]:
        return list(self.attempt.get("nodes") or [self.attempt["node"]]) if self.attempt else []

    @property
    def node_list(self) -> str:
        return compress_hosts(self.nodes)

    @property
    def node_count(self) -> int:
        return int(self.tasks.get("nodes", 1))

    @property
    def is_interactive(self) -> bool:
        """Whether `salloc`, or an `srun` outside any job, has asked for it. Its script is named after that command."""
        return bool(self.tasks) and self.command in ("salloc", "srun")

    @property
    def usage(self) -> Json:
        return self.attempt.get("usage") or {}

    @property
    def cpu_seconds(self) -> float:
        return float(self.usage.get("cpu_seconds", 0))

    @property
    def task_count(self) -> int:
        return int(self.tasks.get("count", 1))

    @property
    def cpus_per_node(self) -> int:
        return math.ceil(float(self.spec["cpus"]))

    @property
    def cpus_per_task(self) -> int:
        return int(self.tasks.get("cpus_per_task") or 1) if self.tasks else self.cpus_per_node

    @property
    def cpus(self) -> int:
        return self.cpus_per_node * self.node_count

    @property
    def memory_per_node(self) -> int:
        return int(self.attempt.get("requested_memory_bytes") or self.spec["memory_bytes"])

    @property
    def gpus_per_node(self) -> float:
        """A share that was asked for only by its size shows as one GPU, and `resources` gives that size."""
        return self.spec["gpus"] or int(bool(self.spec.get("gpu_memory_bytes")))

    def resources(self, unit: str | None = None) -> dict[str, object]:
        """The totals that Slurm calls trackable resources, or TRES."""
        memory = format_memory(self.memory_per_node * self.node_count, unit)
        totals: dict[str, object] = {"cpu": self.cpus, "mem": memory, "node": self.node_count, "billing": self.cpus}
        if self.gpus_per_node:
            totals["gres/gpu"] = self.gpus_per_node * self.node_count
        if size := self.spec.get("gpu_memory_bytes"):
            totals["gres/gpumem"] = format_memory(size * math.ceil(self.gpus_per_node) * self.node_count, unit)
        return totals

    @property
    def gres(self) -> str:
        """The GPUs and FPGA functions of each node, which Slurm calls generic resources."""
        model = f"{self.spec['gpu_model']}:" if self.spec["gpu_model"] else ""
        gpus = [f"gres:gpu:{model}{self.gpus_per_node}"] if self.gpus_per_node else []
        return ",".join(gpus + [f"gres:fpga:{name}:{count}" for name, count in self.spec["functions"].items()])

    def selected_hosts(self, sign: str) -> str:
        """The hosts that the job must use if `sign` is `=`, or must avoid if it is `!=`."""
        lists = (one.removeprefix(f"node{sign}") for one in self.spec["require"] if one.startswith(f"node{sign}"))
        return compress_hosts(name for hosts in lists for name in hosts.split(","))

    @property
    def features(self) -> str:
        return "&".join(one for one in self.spec["require"] if not one.startswith(("node=", "node!=")))

    @property
    def dependency(self) -> str:
        """The job's conditions, for as long as it waits for them."""
        if self.reason != "Dependency":
            return ""
        pairs = (condition.split(":") for condition in self.spec["after"])
        conditions = [f"{_DEPENDENCIES[wanted]}:{id.replace('.', '_')}" for wanted, id in pairs]
        conditions += ["singleton"] if self.spec.get("singleton") else []
        separator = "?" if self.spec.get("after_any") else ","
        return separator.join(f"{condition}(unfulfilled)" for condition in conditions)

    @property
    def comment(self) -> str:
        return str(self.spec.get("comment") or "")

    @property
    def reservation(self) -> str:
        return str(self.spec.get("reservation") or "")

    @property
    def command(self) -> str:
        """The path of the batch script with its arguments, or the command of any other job."""
        words = list(self.spec["command"])
        if "SLURM_JOB_ID" in self.spec["variables"] and "-c" in words:
            # The reader of batch scripts makes a command like `bash -c CODE SCRIPT ARGUMENTS`.
            words = words[words.index("-c") + 2 :]
        return " ".join(map(self._filled, words) if self.spec["templated"] else words)

    def stream_path(self, stream: str) -> str:
        """The file of `stdin`, `stdout` or `stderr`."""
        pattern = self.spec[stream]
        return os.path.join(self.spec["folder"], self._filled(pattern)) if pattern else "/dev/null"

    def _filled(self, pattern: str) -> str:
        index = NO_INDEX if self.is_folded else next(iter(self.indexes), 0)
        known = {"job": self.json["id"], "submission": self.number, "index": index, "slurm_id": self.raw_id}
        known |= {"attempt": self.restarts + 1, "node": self.attempt.get("node", "%N")}
        return pattern.format_map(defaultdict(int, known))
