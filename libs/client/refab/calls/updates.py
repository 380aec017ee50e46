"""Adds the client's method that changes the options of submitted jobs."""

from collections.abc import Iterable, Mapping
from typing import Any

from refab.calls.attempts import AttemptCalls
from refab.calls.usage import UsageCalls
from refab.operations.jobs import States, change_jobs, filter_fields
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.changes import SpecChanges
from refab_common.contracts.requests.updates import Updated
from refab_common.errors import BadInput, Refused
from refab_common.job_options.updatable import UPDATABLE_FIELDS, why_not_updatable
from refab_common.job_options.value_types import JobOrId, is_auto
from refab_common.submission.job_option_table import JOB_OPTIONS
from refab_common.validation import checked


class UpdateCalls(AttemptCalls, UsageCalls):
    """The part of `Client` that updates jobs."""

    def update(
        self,
        id: JobOrId | None = None,
        *,
        reset: str | Iterable[str] = (),
        waiting_only: bool = False,
        where_name: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        state: States | None = None,
        **options: Any,
    ) -> Updated:
        """Changes a job, an array or a workflow's jobs. The keywords are the options of `refab update`.

        They are written as for `submit`, as in `client.update("42", time="2h", memory="4G")`. `reset` names options
        that go back to their defaults, so `reset="time"` removes a time limit. A running job can get only a new
        `time` or `name`, and with `waiting_only` it is left alone. The reply's `groups` say what has changed.

        `where_name`, `user`, `namespace` and `state` choose jobs as the filters of `cancel` do.
        """
        changes = self._changes(id, options, reset)
        filters = filter_fields(where_name, user, namespace, state)
        return self._perform(change_jobs(Updated, "update", id, filters, changes=changes, waiting_only=waiting_only))

    def _changes(self, id: JobOrId | None, options: Mapping[str, Any], reset: str | Iterable[str]) -> dict[str, Any]:
        """Turns job options into the JSON of a `SpecChanges`. An option that is None changes nothing."""
        values = {}
        for keyword in [reset] if isinstance(reset, str) else reset:
            name = _field_of(keyword.removeprefix("--").replace("-", "_"))
            values[name] = JobSpec.model_fields[name].get_default(call_default_factory=True)
        for keyword, value in options.items():
            if value is None:
                continue
            name = _field_of(keyword)
            if name in values:
                raise BadInput(f"{keyword} is both given a value and reset; choose one")
            if name == "memory_bytes" and is_auto(value):
                values[name] = self._suggested_memory(id)
            else:
                convert = JOB_OPTIONS[keyword].declared.value.convert
                values[name] = convert(value) if convert else value
        return checked(SpecChanges, **values).model_dump(mode="json")

    def _suggested_memory(self, id: JobOrId | None) -> int:
        if id is None:
            raise BadInput("memory auto goes by the past runs of one job's name; give a size, or a job's id")
        job = self._get_job(id, all_attempts=False)
        if job.workflow == job.id:
            raise BadInput("memory auto goes by a job's name, and a workflow's jobs have many; give a size, or a node")
        if not (size := self.usage_profile(job.spec.name or job.name, job.owner).suggested_memory_bytes):
            raise Refused(f"memory auto goes by past runs of {job.name}, and there are none; give a size")
        return size


def _field_of(keyword: str) -> str:
    """The field of the spec that an option sets, provided that it can be updated."""
    if keyword not in JOB_OPTIONS:
        updatable = ", ".join(one.keyword for one in JOB_OPTIONS.values() if one.field in UPDATABLE_FIELDS)
        raise BadInput(f"{keyword!r} is not a job option; choose from: {updatable}")
    field = JOB_OPTIONS[keyword].field
    if field is None or field not in UPDATABLE_FIELDS:
        raise BadInput(why_not_updatable(keyword))
    return field
