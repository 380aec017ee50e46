"""Why a job is where it is. Worked out when asked, so that the numbers are today's."""

from refab_common.contracts.base import Reason
from refab_common.contracts.jobs import Job, parse_job_id
from refab_common.contracts.requests import Explanation
from refab_common.units import plural
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.placement import Verdict
from refab_scheduler.domain.records import Submission, Tried

STARTING = Verdict("starting", "its resources are being allocated", "it starts in a moment", {})

ADVICE = {
    "held-by-user": "`refab release {id}` lets it run",
    "missing-folder": "make the folder on the node, then `refab release {id}`; or submit from one that nodes share",
    "lost": "check what it has done so far; `refab release {id}` runs it again",
    "interrupted": "check what it has done so far; `refab release {id}` runs it again",
    "set-aside": "`refab events set-aside` shows the event; `refab release {id}` runs the job again",
    "exit-code": "`refab logs {id} --stderr` shows its errors",
    "signal": "`refab logs {id} --stderr` shows its errors",
    "time-limit": "submit it again with a longer --time",
    "cannot-start": "check the program's name, and the PATH that it was submitted with",
    "no-image": "`refab images add` one that does, and the job starts",
    "no-device": "add a node with such a device, or an image for the devices that there are",
    "load-failed": "the load is tried again; the worker's log has more",
}


class Reasons:
    def __init__(self, core: SchedulerCore) -> None:
        self._core = core
        self._verdicts: dict[str, Verdict] = {}

    def in_queue(self, submission: Submission) -> Reason:
        verdict = self._verdict(submission.shape)
        return Reason(code=verdict.code, message=verdict.message)

    def _verdict(self, shape: str) -> Verdict:
        if shape not in self._verdicts:
            queue = self._core.book.queues[shape]
            needs = self._core.catalogue.ways(queue.shape)[-1]
            verdict = self._core.placement.verdict(needs, self._core.lanes.nodes) if queue.unplaced else None
            if verdict and verdict.code.startswith(("function-", "regions-")) and (deferred := queue.line.deferred):
                verdict = verdict._replace(code=deferred.code, message=deferred.message)
            for lane in () if verdict else queue.spare.values():
                if (whole := lane.slot.allocation.whole) and lane.slot.state == "open":
                    where = f"{lane.slot.allocation.node}/{whole.device}/{whole.region}"
                    work = (
                        f"{whole.image.name} is being loaded on {where}" if whole.image else f"{where} is being reset"
                    )
                    verdict = Verdict("reprogramming", work, "it starts when that is done", {})
            self._verdicts[shape] = verdict or STARTING
        return self._verdicts[shape]

    def on_worker(self, job: Tried) -> Reason | None:
        lane = self._core.lanes.by_id[job.slot or ""]
        node = self._core.lanes.nodes[lane.slot.allocation.node].node
        if node.state == "unreachable":
            return Reason(code="node-unreachable", message=f"its node {node.name} does not answer")
        if job.wish == "cancel":
            return Reason(code="cancelling", message=f"it is being ended on {node.name}")
        if job.started_at is not None:
            return None
        if ahead := list(lane.jobs).index(job.ticket):
            return Reason(code="queued", message=f"queued on {node.name} behind {plural(ahead, 'short job')}")
        return Reason(code="starting", message=f"starting on {node.name}")

    def explain(self, job: Job) -> Explanation:
        where = f" on {job.attempts[-1].node}" if job.attempts else ""
        reason = job.reason or Reason(
            code=job.state, message=f"it {'is ' * (job.state == 'running')}{job.state}{where}"
        )
        submission = self._core.book.submissions.get(str(parse_job_id(job.id)[0]))
        verdict = self._verdicts.get(submission.shape) if submission and job.state == "pending" else None
        advice = ADVICE.get(reason.code, "").format(id=job.id) or (verdict.advice if verdict else None)
        nodes = verdict.ruled_out if verdict else {}
        return Explanation(id=job.id, state=job.state, **reason.model_dump(), advice=advice, nodes=nodes)
