"""Every job has one state, which changes only as the table of transitions allows."""

import json

import pytest

from refab_common.indexes import Indexes
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.model.job_states import TRANSITIONS, IllegalTransition
from refab_scheduler.domain.model.jobs import JobRecord
from support.in_memory.fault_simulation import check_random_faults


def states_in(core):
    return {job.id: job.state for job in core.store.records.values()}


@pytest.mark.heavy
@pytest.mark.parametrize("seed", range(3))
def test_the_state_that_is_derived_on_loading_is_the_one_that_the_job_had(monkeypatch, seed):
    step, seen = SchedulerCore.step, set()

    def checked_step(core, now, inputs):
        out = step(core, now, inputs)
        if any(kind in ("tried", "submissions") for kind, _ in out.records):
            loaded = SchedulerCore(core.settings, core.plugins.profile)
            loaded.restore(core.snapshot())
            assert states_in(loaded) == states_in(core)
            seen.update(states_in(core).values())
        return out

    monkeypatch.setattr(SchedulerCore, "step", checked_step)
    check_random_faults(seed)

    assert {"waiting", "assigned", "running"} <= seen
    assert not seen & {"new", "unassigned"}, "these states must not outlast a step"


def test_a_job_that_is_retried_goes_through_the_table(cluster, monkeypatch):
    move_to, path = JobRecord.move_to, []
    monkeypatch.setattr(JobRecord, "move_to", lambda job, state: (path.append(state), move_to(job, state)))
    cluster.add_node("n1")
    cluster.submit(runtime=1, exit_code=1, retries=1)
    cluster.advance(10)

    attempt = ["assigned", "running", "unassigned"]
    assert path == [*attempt, "waiting", *attempt, "failed"]


def test_a_transition_that_the_table_does_not_have_raises_and_changes_nothing(cluster):
    cluster.add_node("n1", cpus=1)
    array = cluster.submit(runtime=100, array="0-2")
    cluster.advance(1)
    core = cluster.parts["scheduler"].core
    store, before = core.store, core.snapshot()

    with pytest.raises(IllegalTransition, match="from running to succeeded"):
        store.finish(store.records[f"{array}.0"], "succeeded")
    with pytest.raises(IllegalTransition, match="from waiting to succeeded"):
        store.move(store.submissions[array], Indexes.one(1), "waiting", "succeeded")
    with pytest.raises(IllegalTransition, match="are not held"):
        store.move(store.submissions[array], Indexes.one(1), "held", "waiting")
    assert core.snapshot() == before


def test_the_table_has_a_row_for_every_state_that_can_be_reached():
    assert set().union(*TRANSITIONS.values()) == set(TRANSITIONS)


def test_a_record_is_stored_under_its_released_names_and_without_its_state(cluster):
    cluster.add_node("n1")
    job = cluster.submit(runtime=100)
    cluster.advance(1)

    stored = json.loads(cluster.parts["scheduler"].core.snapshot()["tried"][job])

    assert (stored["slot"], stored["wish"], stored["parked"]) == ("a1", None, False)
    assert not stored.keys() & {"state", "allocation_id", "requested_action", "awaits_gang"}
