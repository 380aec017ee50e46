"""The checks that an update and a rescue with new options have in common."""

from collections.abc import Iterable

from refab.plugins import Submission as PluginSubmission
from refab_common.contracts.jobs.changes import SpecChanges, check_changed_spec
from refab_common.contracts.jobs.spec import MAX_SPEC_BYTES
from refab_common.errors import BadInput, Refused
from refab_common.job_options.updatable import SHARED_FIELDS
from refab_common.limits import check_size
from refab_common.submission.job_option_table import JOB_OPTIONS
from refab_common.submission.job_size import json_bytes
from refab_scheduler.domain.framework import Plugins
from refab_scheduler.domain.jobs.specs import SameJobs
from refab_scheduler.domain.model.jobs import Submission

MOST_VARIANTS = 256
"""How many different specs and shapes one submission may get by updates. Each adds to the cost of moving its jobs."""


def flags_of(changes: SpecChanges) -> str:
    """The changed options as users type them, such as `--cpus, --time`."""
    return ", ".join(option.flag for option in JOB_OPTIONS.values() if option.field in changes.values)


def check_changes(submission: Submission, index: int | None, changes: SpecChanges) -> None:
    """Checks that the changes make sense for the submission, or for its job with that index."""
    is_for_one_job = index is not None and submission.spec.array
    if is_for_one_job and (shared := changes.only(*SHARED_FIELDS)):
        raise Refused(f"the jobs of an array share their {flags_of(shared)}; give the array's id, {submission.id}")
    if is_for_one_job and max(len(submission.updated), len(submission.resized)) >= MOST_VARIANTS:
        raise Refused(
            f"the jobs of array {submission.id} already have {MOST_VARIANTS} different sets of options, which is the "
            "limit; update the whole array, or submit this job on its own"
        )


def check_reviewed(groups: Iterable[SameJobs], reviewed_options: SpecChanges | None) -> None:
    """The admission webhook saw one spec, but an array's jobs can differ, and another update may have come between."""
    for same in groups if reviewed_options else ():
        if SpecChanges.all_of(same.spec) != reviewed_options:
            raise Refused(
                f"job {same.submission.job_id(same.indexes.ranges[0][0])} would get other options than the site's "
                "admission webhook has allowed, because the jobs of its array differ or it has just changed; "
                "try again, and give that job's own id"
            )


def admit(plugins: Plugins, submission: Submission, groups: Iterable[SameJobs]) -> tuple[str, ...]:
    """Checks the changed jobs as if they were being submitted, and returns the admission plugins' warnings."""
    warnings: list[str] = []
    for same in groups:
        try:
            check_changed_spec(submission.spec, same.spec)
        except BadInput as error:
            raise BadInput(f"job {submission.id}: {error}") from None
        check_size("the job's description", json_bytes(same.spec), MAX_SPEC_BYTES, "shorten its longest options")
        warnings += plugins.admit(PluginSubmission(same.spec, same.shape, len(same.indexes)))
    return tuple(dict.fromkeys(warnings))
