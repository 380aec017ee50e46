"""Words the ends of attempts that exceeded their share of a GPU or left it idle, and sizes their next request.

Such attempts have the outcomes `memory-limit` and `idle`, because a released client refuses an outcome that it does
not know. The exit's `detail` tells them apart, and the attempt's reason has a code of its own.
"""

from collections.abc import Iterable

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Shape
from refab_common.contracts.usage import Usage, round_up
from refab_common.tree import NodeInfo, gpu_demand
from refab_common.units import format_duration, format_size
from refab_scheduler.domain.model.jobs import AttemptRecord

GPU_MEMORY_LIMIT = "gpu-memory-limit"


def describe_gpu_overrun(peak: int | None, share: int | None, node: str) -> str:
    return f"its GPU memory reached {format_size(peak or 0)}, over its share of {format_size(share or 0)} on {node}"


def gpu_failure(attempt: AttemptRecord, detail: str | None) -> Reason | None:
    if detail != "gpu" or not (usage := attempt.usage):
        return None
    if attempt.outcome == "memory-limit":
        overrun = describe_gpu_overrun(usage.gpu_peak_memory_bytes, usage.gpu_share_bytes, attempt.node)
        return Reason(code=GPU_MEMORY_LIMIT, message=f"killed: {overrun}")
    if attempt.outcome == "idle":
        idle = format_duration(usage.gpu_idle_seconds or 0)
        return Reason(code="gpu-idle", message=f"ended because it left its GPU on {attempt.node} idle for {idle}")
    return None


def next_gpu_memory_request(usage: Usage, shape: Shape, node_infos: Iterable[NodeInfo]) -> int | None:
    """Returns at least twice the share that the attempt had, or None if no GPU that suits the job has more."""
    sizes = (gpu.memory_bytes or 0 for one in node_infos for gpu in one.node.gpus if gpu_demand(gpu, shape))
    return raised_request(usage.gpu_peak_memory_bytes or 0, usage.gpu_share_bytes or 0, max(sizes, default=0))


def raised_request(peak: int, had: int, largest: int) -> int | None:
    """The job was killed while its memory still grew, so its peak is only the least that it needs."""
    return min(largest, max(round_up(peak), 2 * had)) if largest > max(peak, had) else None


def gpu_figures_of_all(usages: list[Usage]) -> dict[str, object]:
    """The fields of `Usage` about GPUs for a job on several nodes, from those of each node."""
    peaks = [one.gpu_peak_memory_bytes for one in usages if one.gpu_peak_memory_bytes is not None]
    figures: dict[str, object] = {"gpu_peak_memory_bytes": max(peaks, default=None)}
    if busy := [one for one in usages if one.gpu_utilization is not None]:
        figures["gpu_utilization"] = round(sum(one.gpu_utilization or 0 for one in busy) / len(busy), 3)
        figures["gpu_seconds"] = sum(one.gpu_seconds or 0 for one in busy)
    return figures
