"""Runs some fault simulations, and proves that they notice broken decisions. `make chaos ARGS=--cores` runs more."""

import pytest

from refab_accelerator.domain.loader import Loader
from refab_accelerator.domain.planner import Planner
from refab_common.bus.wire import Span
from refab_common.contracts.resources import WholeRegion
from refab_common.placement.reservation_index import ReservationIndex
from refab_common.tree import NodeInfo
from refab_inventory.domain.core import InventoryCore
from refab_scheduler.domain.jobs.idempotency import IdempotencyKeys
from refab_scheduler.domain.updates.commands import JobUpdates
from refab_simulator.cluster import MemoryCluster
from refab_worker.domain.core import WorkerCore
from refab_worker.domain.devices import DeviceState
from support.in_memory.fault_simulation import check_random_faults

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("seed", [*range(40), 1685])
def test_every_job_ends_and_nothing_is_left_allocated(seed):
    check_random_faults(seed)


def ignoring_jobs(method):
    return lambda devices, request, held, leaving: method(devices, request, [], leaving)


def not_draining(method):
    def change(inventory, where, **values):
        return inventory._lock(where) if values == {"state": "draining"} else method(inventory, where, **values)

    return change


def forgetting_instances(method):
    def add(node_info, allocation):
        method(node_info, allocation)
        for instances in node_info.taken.values():
            instances.clear()

    return add


def never_resetting(method):
    return lambda devices, allocation, reset: method(devices, allocation, False)


def trusting_the_job(method):
    return lambda devices, notice: method(
        devices, notice.model_copy(update={"image": devices._operations[str(notice.region)].inspection.expected})
    )


def keeping_the_last_lock(method):
    return lambda loader, load: method(loader, load) if loader._demands else None


def always(answer):
    return lambda method: lambda *arguments: answer


SABOTAGE = {
    "an attempt started twice": [(WorkerCore, "_is_from_an_earlier_boot", always(False))],
    "under a running job": [(InventoryCore, "_change_region", not_draining), (DeviceState, "load", ignoring_jobs)],
    "an instance that is in use": [(NodeInfo, "add", forgetting_instances)],
    "another job left behind": [(DeviceState, "take_back", never_resetting)],
    "on the wrong image": [(WholeRegion, "is_prepared", always(True))],
    "a job waits for ever": [(Planner, "_load_several", always(False)), (Planner, "_plan_drains", always(None))],
    "a region stays out of service": [(Loader, "_unlock", keeping_the_last_lock)],
    "differs from the hardware": [
        (DeviceState, "inspected", trusting_the_job),
        (DeviceState, "region_checked", always(None)),
    ],
    "a job was given booked resources": [(ReservationIndex, "in_the_way", always([]))],
    "an accepted update was lost": [(JobUpdates, "_apply", always(None))],
}


@pytest.mark.parametrize("complaint", SABOTAGE)
def test_the_simulations_notice_broken_decisions(complaint, monkeypatch):
    for owner, name, spoil in SABOTAGE[complaint]:
        monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    complaints = []
    # Few simulations show some faults, so one that has goes first.
    for seed in (21, *range(200)):
        try:
            check_random_faults(seed, MemoryCluster)
        except AssertionError as error:
            if complaint in str(error):
                return
            complaints.append(str(error))
    pytest.fail(f"no simulation noticed; they said: {complaints}")


def test_the_simulations_bring_readers_repeated_and_void_messages(monkeypatch):
    follows, dropped = Span.follows, set()

    def watched(span, applied, as_target):
        if not (is_taken := follows(span, applied, as_target=as_target)):
            dropped.add("repeated" if span.last <= applied else "void")
        return is_taken

    monkeypatch.setattr(Span, "follows", watched)
    check_random_faults(0)
    assert dropped == {"repeated", "void"}


def test_the_simulations_notice_a_forgotten_key(monkeypatch):
    monkeypatch.setattr(IdempotencyKeys, "find", lambda keys, request: None)
    with pytest.raises(AssertionError, match="a retried submit got another job"):
        check_random_faults(0)
