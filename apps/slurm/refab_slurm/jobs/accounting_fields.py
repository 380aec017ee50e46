"""The rows and columns that `sacct` can show."""

import math
from collections.abc import Callable
from typing import NamedTuple

from refab_slurm.formats.reports import ReportField
from refab_slurm.formats.values import format_cpu_time, format_duration, format_memory, format_moment
from refab_slurm.gateway import unix_id_of
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.queue_fields import format_resources
from refab_slurm.jobs.step import SlurmStep
from refab_slurm.site import CLUSTER_NAME


class Record(NamedTuple):
    """One row, which is a job or one of its steps."""

    job: SlurmJob
    step: SlurmStep | None
    unit: str | None
    """The value of `--units`."""
    derived_exit_code: int = 0
    """For a job, the highest exit code of the steps that `srun` has run in it."""

    @property
    def shown(self) -> SlurmJob | SlurmStep:
        return self.step or self.job

    @property
    def state(self) -> str:
        job = self.job
        if self.step:
            return self.step.state
        if job.state == "CANCELLED" and job.message.startswith("cancelled by "):
            user = job.message.removeprefix("cancelled by ")
            return f"CANCELLED by {user if unix_id_of(user) is None else unix_id_of(user)}"
        return "RUNNING" if job.state == "COMPLETING" else job.state

    def size(self, size: float | None) -> str:
        if size is None:
            return ""
        return format_memory(int(size), self.unit) if self.unit else f"{int(size) // 1024}K"

    def used_resources(self) -> str:
        """Slurm's TRESUsageIn fields. The batch step has the GPU figures of the whole job."""
        if not (self.step and self.step.label == "batch" and (usage := self.job.usage)):
            return ""
        used = {"cpu": format_duration(self.step.cpu_seconds)}
        if (gpu_peak := usage.get("gpu_peak_memory_bytes")) is not None:
            used["gres/gpumem"] = format_memory(int(gpu_peak), self.unit) if self.unit else f"{int(gpu_peak) >> 20}M"
        if (utilization := usage.get("gpu_utilization")) is not None:
            used["gres/gpuutil"] = f"{100 * utilization * max(1, self.job.spec['gpus']):.0f}"
        used["mem"] = self.size(self.step.peak_memory_bytes or 0)
        return ",".join(f"{name}={amount}" for name, amount in used.items())

    def resources(self) -> str:
        totals = self.job.resources(self.unit)
        if step := self.step:
            memory = format_memory(self.job.memory_per_node * step.node_count, self.unit)
            totals = {"cpu": step.cpus, "mem": memory, "node": step.node_count}
            totals |= {"gres/gpu": step.gpus} if step.gpus else {}
        return format_resources(dict(sorted(totals.items())))


def _of_job(value: Callable[[SlurmJob], object]) -> Callable[[Record], object]:
    """Makes a column that is empty for a step."""
    return lambda row: "" if row.step else value(row.job)


def _minutes(limit: float | None) -> object:
    return "UNLIMITED" if limit is None else math.ceil(limit / 60)


def _requested_memory(row: Record) -> str:
    return "" if row.step else format_memory(row.job.memory_per_node * row.job.node_count, row.unit)


def _submit_time(row: Record) -> str:
    return format_moment(row.step.start_time if row.step else row.job.submit_time, "Unknown")


def _start_time(row: Record) -> str:
    return format_moment(row.shown.start_time, "None" if row.job.has_ended else "Unknown")


def _virtual_size(row: Record) -> str:
    return row.size(row.job.usage.get("virtual_bytes")) if row.step and row.step.label == "batch" else ""


ACCOUNTING_FIELDS: list[ReportField[Record]] = [
    ReportField("Account", 10, lambda row: row.job.account),
    ReportField("AllocCPUS", 10, lambda row: row.shown.cpus),
    ReportField("AllocNodes", 10, lambda row: row.shown.node_count),
    ReportField("AllocTRES", 10, lambda row: row.resources() if row.job.attempt else ""),
    ReportField("Cluster", 10, lambda _: CLUSTER_NAME),
    ReportField("Comment", 14, _of_job(lambda job: job.comment)),
    ReportField("Constraints", 19, _of_job(lambda job: job.features)),
    ReportField("CPUTime", 10, lambda row: format_duration(int(row.shown.elapsed) * row.shown.cpus)),
    ReportField("CPUTimeRAW", 10, lambda row: int(row.shown.elapsed) * row.shown.cpus),
    ReportField("DerivedExitCode", 15, lambda row: "" if row.step else f"{row.derived_exit_code}:0"),
    ReportField("Elapsed", 10, lambda row: format_duration(row.shown.elapsed)),
    ReportField("ElapsedRaw", 10, lambda row: int(row.shown.elapsed)),
    ReportField("Eligible", 19, _submit_time),
    ReportField("End", 19, lambda row: format_moment(row.shown.end_time, "Unknown")),
    ReportField("ExitCode", 8, lambda row: "{}:{}".format(*row.shown.exit_status)),
    ReportField("Group", 9, _of_job(lambda job: job.json["namespace"])),
    ReportField("JobID", -12, lambda row: row.shown.id),
    ReportField("JobIDRaw", -12, lambda row: f"{row.job.raw_id}.{row.step.label}" if row.step else row.job.raw_id),
    ReportField("JobName", 10, lambda row: row.shown.name),
    ReportField("MaxRSS", 10, lambda row: row.size(row.step.peak_memory_bytes) if row.step else ""),
    ReportField("MaxVMSize", 10, _virtual_size),
    ReportField("NCPUS", 10, lambda row: row.shown.cpus),
    ReportField("NNodes", 8, lambda row: row.shown.node_count),
    ReportField("NodeList", 15, lambda row: row.shown.node_list or "None assigned"),
    ReportField("NTasks", 8, lambda row: row.step.task_count if row.step else ""),
    ReportField("Partition", 10, _of_job(lambda job: job.partition)),
    ReportField("Priority", 10, _of_job(lambda job: job.priority)),
    ReportField("QOS", 10, _of_job(lambda job: job.qos)),
    ReportField("Reason", 22, _of_job(lambda job: job.reason)),
    ReportField("ReqCPUS", 8, lambda row: row.shown.cpus),
    ReportField("ReqMem", 10, _requested_memory),
    ReportField("ReqNodes", 8, lambda row: row.shown.node_count),
    ReportField("ReqTRES", 10, lambda row: "" if row.step else row.resources()),
    ReportField("Reservation", 20, _of_job(lambda job: job.reservation)),
    ReportField("Restarts", 8, _of_job(lambda job: job.restarts)),
    ReportField("Start", 19, _start_time),
    ReportField("State", 10, lambda row: row.state),
    ReportField("StdErr", 20, _of_job(lambda job: job.stream_path("stderr"))),
    ReportField("StdOut", 20, _of_job(lambda job: job.stream_path("stdout"))),
    ReportField("Submit", 19, _submit_time),
    ReportField("SystemComment", 15, _of_job(lambda job: job.message)),
    ReportField("Timelimit", 10, _of_job(lambda job: format_duration(job.time_limit))),
    ReportField("TimelimitRaw", 10, _of_job(lambda job: _minutes(job.time_limit))),
    ReportField("TotalCPU", 10, lambda row: format_cpu_time(row.shown.cpu_seconds)),
    *(ReportField(f"TRESUsageIn{kind}", 14, Record.used_resources) for kind in ("Ave", "Max", "Min", "Tot")),
    ReportField("UID", 6, _of_job(lambda job: "" if job.user_id is None else job.user_id)),
    ReportField("User", 9, _of_job(lambda job: job.user)),
    ReportField("WorkDir", 20, _of_job(lambda job: job.spec["folder"])),
]

_NOT_RECORDED = """
    AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize ConsumedEnergy
    ConsumedEnergyRaw Flags GID Layout MaxDiskRead MaxDiskReadNode MaxDiskReadTask MaxDiskWrite MaxDiskWriteNode
    MaxDiskWriteTask MaxPages MaxPagesNode MaxPagesTask MaxRSSNode MaxRSSTask MaxVMSizeNode MaxVMSizeTask MinCPU
    MinCPUNode MinCPUTask Planned ReqCPUFreq Reserved ResvCPU SubmitLine Suspended SystemCPU
    TRESUsageOutAve TRESUsageOutMax TRESUsageOutMin TRESUsageOutTot UserCPU WCKey
"""
"""These columns stay empty, as they do in a Slurm that gathers no such figures."""
ACCOUNTING_FIELDS += [ReportField(name, 10, lambda _: "") for name in _NOT_RECORDED.split()]
