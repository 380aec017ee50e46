"""Builds the description of a pool that `refab pools list` shows."""

from typing import Literal

from refab_common.contracts.base import Reason
from refab_common.contracts.pools import PoolJobs, PoolView, PoolWorkers
from refab_common.units import format_duration
from refab_provisioner.domain.records import Pilot, PoolRecord


def pool_view(pool: PoolRecord, pilots: list[Pilot], max_failures: int) -> PoolView:
    uncertain = [pilot for pilot in pilots if pilot.state == "unknown" or pool.site_error]
    workers = PoolWorkers(
        asked=sum(pilot.counted_workers for pilot in pilots),
        queued=sum(pilot.expected_workers for pilot in pilots) - sum(pilot.expected_workers for pilot in uncertain),
        active=sum(pilot.live_workers for pilot in pilots),
        unknown=sum(pilot.counted_workers - pilot.live_workers for pilot in uncertain),
    )
    running = sum(worker.running for pilot in pilots for worker in pilot.workers.values())
    return PoolView(
        name=pool.spec.name,
        state=_state(pool, max_failures),
        reason=_problem(pool),
        workers=workers,
        jobs=PoolJobs(running=running, succeeded=pool.succeeded, failed=pool.failed),
        ends_at=pool.ends_at,
        spec=pool.spec,
    )


def _state(pool: PoolRecord, max_failures: int) -> Literal["ready", "backing-off", "stopped", "ended", "removing"]:
    if pool.removal or pool.ended:
        return "removing" if pool.removal else "ended"
    if pool.failures >= max_failures:
        return "stopped"
    return "backing-off" if pool.failures else "ready"


def _problem(pool: PoolRecord) -> Reason | None:
    """The problem to show for a pool, if it has one.

    A pool has *declined* the jobs that its workers turned out not to run. `short_stay` is the wall time that those
    workers had left on joining, if that was too little.
    """
    if pool.site_error:
        earlier = f"\nBefore that, {pool.failure.message}" if pool.failure else ""
        return Reason(code="site-away", message=f"the site does not answer: {pool.site_error}{earlier}")
    if pool.declined and not pool.failure:
        message = "a worker sat idle while jobs waited, so the pool no longer grows for those; `refab why ID` says why"
        if pool.short_stay is not None:
            message = (
                f"its workers have only {format_duration(pool.short_stay)} left once they have started, so the pool no "
                "longer grows for jobs that need more; lower their --time, or give it more --walltime or less --setup"
            )
        return Reason(code="declined", message=message)
    return pool.failure
