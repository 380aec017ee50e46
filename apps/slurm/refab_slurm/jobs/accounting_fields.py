"""The rows and columns that `sacct` can show."""

import math
from collections.abc import Callable
from typing import NamedTuple

from refab_slurm.formats.reports import ReportField
from refab_slurm.formats.values import format_cpu_time, format_duration, format_memory, format_moment
from refab_slurm.gateway import unix_id_of
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.queue_fields import format_resources
from refab_slurm.site import CLUSTER_NAME


class Record(NamedTuple):
    """One row, which is a job or its batch step. Refab measures a job as a whole, so that step has all of its usage."""

    job: SlurmJob
    is_step: bool
    unit: str | None
    """The value of `--units`."""

    @property
    def suffix(self) -> str:
        return ".batch" if self.is_step else ""

    @property
    def usage(self) -> dict[str, float]:
        return self.job.attempt.get("usage") or {}

    @property
    def step_was_killed(self) -> bool:
        job = self.job
        return (
            job.state in ("CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "REQUEUED") or job.reason_code == "signal"
        )

    @property
    def state(self) -> str:
        job = self.job
        if self.is_step and self.step_was_killed:
            return "CANCELLED"
        if job.state == "CANCELLED" and job.message.startswith("cancelled by "):
            user = job.message.removeprefix("cancelled by ")
            return f"CANCELLED by {user if unix_id_of(user) is None else unix_id_of(user)}"
        return "RUNNING" if job.state == "COMPLETING" else job.state

    @property
    def exit_code(self) -> str:
        code = self.job.attempt.get("exit_code") or 0
        if self.is_step and self.step_was_killed:
            return f"0:{code - 128}" if code > 128 else f"{code}:0"
        return "{}:{}".format(*self.job.exit_status)

    def measured(self, size: float | None) -> str:
        if size is None or not self.is_step:
            return ""
        return format_memory(int(size), self.unit) if self.unit else f"{int(size) // 1024}K"

    def resources(self) -> str:
        totals = self.job.resources(self.unit)
        return format_resources(
            {name: totals[name] for name in sorted(totals) if name != "billing" or not self.is_step}
        )


def _of_job(value: Callable[[SlurmJob], object]) -> Callable[[Record], object]:
    """Makes a column that is empty for a step."""
    return lambda row: "" if row.is_step else value(row.job)


def _minutes(limit: float | None) -> object:
    return "UNLIMITED" if limit is None else math.ceil(limit / 60)


def _user_id(job: SlurmJob) -> object:
    id = unix_id_of(job.json["unix_user"] or job.user)
    return "" if id is None else id


def _requested_memory(row: Record) -> str:
    return "" if row.is_step else format_memory(row.job.memory_per_node * row.job.node_count, row.unit)


def _submit_time(row: Record) -> str:
    return format_moment(row.job.start_time if row.is_step else row.job.submit_time, "Unknown")


ACCOUNTING_FIELDS: list[ReportField[Record]] = [
    ReportField("Account", 10, lambda row: row.job.account),
    ReportField("AllocCPUS", 10, lambda row: row.job.cpus),
    ReportField("AllocNodes", 10, lambda row: row.job.node_count),
    ReportField("AllocTRES", 10, lambda row: row.resources() if row.job.attempt else ""),
    ReportField("Cluster", 10, lambda _: CLUSTER_NAME),
    ReportField("Comment", 14, _of_job(lambda job: job.comment)),
    ReportField("Constraints", 19, _of_job(lambda job: job.features)),
    ReportField("CPUTime", 10, lambda row: format_duration(int(row.job.elapsed) * row.job.cpus)),
    ReportField("CPUTimeRAW", 10, lambda row: int(row.job.elapsed) * row.job.cpus),
    ReportField("DerivedExitCode", 15, _of_job(lambda _: "0:0")),
    ReportField("Elapsed", 10, lambda row: format_duration(row.job.elapsed)),
    ReportField("ElapsedRaw", 10, lambda row: int(row.job.elapsed)),
    ReportField("Eligible", 19, _submit_time),
    ReportField("End", 19, lambda row: format_moment(row.job.end_time, "Unknown")),
    ReportField("ExitCode", 8, lambda row: row.exit_code),
    ReportField("Group", 9, _of_job(lambda job: job.json["namespace"])),
    ReportField("JobID", -12, lambda row: row.job.id + row.suffix),
    ReportField("JobIDRaw", -12, lambda row: f"{row.job.raw_id}{row.suffix}"),
    ReportField("JobName", 10, lambda row: "batch" if row.is_step else row.job.name),
    ReportField("MaxRSS", 10, lambda row: row.measured(row.job.attempt.get("peak_memory_bytes"))),
    ReportField("MaxVMSize", 10, lambda row: row.measured(row.usage.get("virtual_bytes"))),
    ReportField("NCPUS", 10, lambda row: row.job.cpus),
    ReportField("NNodes", 8, lambda row: row.job.node_count),
    ReportField("NodeList", 15, lambda row: row.job.node_list or "None assigned"),
    ReportField("NTasks", 8, lambda row: 1 if row.is_step else ""),
    ReportField("Partition", 10, _of_job(lambda job: job.partition)),
    ReportField("Priority", 10, _of_job(lambda job: job.priority)),
    ReportField("QOS", 10, _of_job(lambda job: job.qos)),
    ReportField("Reason", 22, _of_job(lambda job: job.reason)),
    ReportField("ReqCPUS", 8, lambda row: row.job.cpus),
    ReportField("ReqMem", 10, _requested_memory),
    ReportField("ReqNodes", 8, lambda row: row.job.node_count),
    ReportField("ReqTRES", 10, lambda row: "" if row.is_step else row.resources()),
    ReportField("Reservation", 20, _of_job(lambda job: job.reservation)),
    ReportField("Restarts", 8, _of_job(lambda job: job.restarts)),
    ReportField("Start", 19, lambda row: format_moment(row.job.start_time, "None" if row.job.has_ended else "Unknown")),
    ReportField("State", 10, lambda row: row.state),
    ReportField("StdErr", 20, _of_job(lambda job: job.stream_path("stderr"))),
    ReportField("StdOut", 20, _of_job(lambda job: job.stream_path("stdout"))),
    ReportField("Submit", 19, _submit_time),
    ReportField("SystemComment", 15, _of_job(lambda job: job.message)),
    ReportField("Timelimit", 10, _of_job(lambda job: format_duration(job.time_limit))),
    ReportField("TimelimitRaw", 10, _of_job(lambda job: _minutes(job.time_limit))),
    ReportField("TotalCPU", 10, lambda row: format_cpu_time(row.usage.get("cpu_seconds", 0))),
    ReportField("UID", 6, _of_job(_user_id)),
    ReportField("User", 9, _of_job(lambda job: job.user)),
    ReportField("WorkDir", 20, _of_job(lambda job: job.spec["folder"])),
]

_NOT_RECORDED = """
    AdminComment AssocID AveCPU AveCPUFreq AveDiskRead AveDiskWrite AvePages AveRSS AveVMSize ConsumedEnergy
    ConsumedEnergyRaw Flags GID Layout MaxDiskRead MaxDiskReadNode MaxDiskReadTask MaxDiskWrite MaxDiskWriteNode
    MaxDiskWriteTask MaxPages MaxPagesNode MaxPagesTask MaxRSSNode MaxRSSTask MaxVMSizeNode MaxVMSizeTask MinCPU
    MinCPUNode MinCPUTask Planned ReqCPUFreq Reserved ResvCPU SubmitLine Suspended SystemCPU TRESUsageInAve
    TRESUsageInMax TRESUsageInMin TRESUsageInTot TRESUsageOutAve TRESUsageOutMax TRESUsageOutMin TRESUsageOutTot UserCPU
    WCKey
"""
"""These columns stay empty, as they do in a Slurm that gathers no such figures."""
ACCOUNTING_FIELDS += [ReportField(name, 10, lambda _: "") for name in _NOT_RECORDED.split()]
