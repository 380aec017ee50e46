import pytest

from refab_cli import top
from refab_cli.commands.jobs import showing
from refab_common.contracts.jobs import Attempt, Job, JobSpec
from refab_common.contracts.usage import Usage
from refab_common.units import MIB


@pytest.mark.parametrize(("is_lower_bound", "shown"), [(True, "at least 30 MiB"), (False, "30 MiB")])
def test_every_table_says_when_a_peak_is_a_lower_bound(is_lower_bound, shown):
    peak, usage = {"peak_memory_bytes": 30 * MIB}, Usage(method="proc", peak_at=1, peak_is_lower_bound=is_lower_bound)
    attempt, spec = Attempt(number=1, node="n1", usage=usage, **peak), JobSpec(command=("fit",), folder="/")
    plain = {"id": "1", "name": "fit", "owner": "user", "submitted_at": 0, "reason": None, "exit_code": None}
    job = Job(state="running", attempts=(attempt,), spec=spec, **peak, **plain)
    for row in (showing._row(job), showing._attempt_row(attempt), top._job_row(job, now=2)):
        assert shown in row
