"""Adds the client's methods that say what jobs have used."""

import logging
from collections.abc import Callable

from refab.connection import Connection, checked_id, with_query
from refab.operations import submitting
from refab.operations.jobs import Moment, seconds_since_1970
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.steps import JobStep, StepPage
from refab_common.contracts.requests.accounting import AccountingReport, AccountingRow, GroupBy, Interval
from refab_common.contracts.usage import Profile, Series
from refab_common.job_options.value_types import JobOrId

log = logging.getLogger(__name__)


class UsageCalls(Connection):
    """The part of `Client` that is about measured memory and CPU time, and about accounting."""

    def usage_series(self, id: JobOrId, attempt: int | None = None) -> Series:
        """Returns memory and CPU time over the life of the job's last attempt, or of the given one."""
        return self._call(Series, with_query(f"/jobs/{checked_id(id)}/usage", attempt=attempt))

    def steps(self, id: JobOrId) -> list[JobStep]:
        """Returns the steps that `srun` has run in all attempts of one job, with what each has used."""
        steps: list[JobStep] = []
        after: int | None = 0
        while after is not None:
            page = self._call(StepPage, "/jobs/steps", {"jobs": [checked_id(id)], "after": after})
            steps += page.steps
            after = page.next
        return steps

    def usage_profile(self, name: str, owner: str | None = None) -> Profile:
        """Returns what recent jobs of this name have used. They are your own, unless an owner is given."""
        return self._perform(submitting.get_usage_profile(name, owner))

    def accounting(
        self,
        by: GroupBy = "user",
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        every: Interval | None = None,
        time_zone: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        limit: int | None = None,
        tell: Callable[[str], None] = log.warning,
    ) -> list[AccountingRow]:
        """Returns allocated and used hours, waits and efficiency for each user, namespace, job name or node.

        With `every`, each day, week or month in the `time_zone`, by default UTC, has rows of its own. The keys beyond
        the `limit` share a row whose key is None. `tell` is called with a sentence if the figures are incomplete.
        """
        period = {"since": seconds_since_1970(since), "until": seconds_since_1970(until), "time_zone": time_zone}
        path = with_query("/accounting", by=by, every=every, user=user, namespace=namespace, limit=limit, **period)
        report = self._call(AccountingReport, path)
        if not report.is_complete:
            tell("the jobs from before the last upgrade are still being counted, so these figures may be too low")
        return list(report.rows)

    def with_suggested_memory(self, spec: JobSpec, tell: Callable[[str], None] = log.info) -> JobSpec:
        """Returns the spec with the memory that past runs of its name suggest, or unchanged if there were none.

        `tell` is called with a sentence for the user about the amount that was chosen.
        """
        return self._perform(submitting.with_suggested_memory(spec, tell))
