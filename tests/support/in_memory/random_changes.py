"""The updates, start conditions, reservations and jobs on two nodes of a fault simulation, and the checks on them."""

from collections import Counter
from contextlib import suppress
from itertools import combinations

from refab_common.contracts.events import JobsAssigned
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.job_filters import ChangeMatchingJobs, JobFilter
from refab_common.contracts.reservations import ReservationAdded, ReservationChanged, ReservationEnded
from refab_common.errors import BadInput, Refused
from refab_simulator.machine import Behaviour

BOOKINGS = [
    {"nodes": ["n2"]},
    {"devices": ["n1/fpga0", "n1/gpu0"]},
    {"device_type": "emu", "image": "c"},
    {"device_type": "emu", "count": 2, "image": "ab"},
    {"device_type": "emu", "image": "d"},
]


class RandomChanges:
    """What users do to jobs after submitting them, and what they book, in the cluster of a `FaultSimulation`."""

    def __init__(self, simulation):
        self.cluster = simulation.cluster
        self.chance = simulation.chance
        self.jobs = simulation.jobs
        self.booked = []
        self.updated_cpus = {}
        """For each single job that was updated while it waited: the new CPUs, and its attempts until then."""
        self.single_jobs = []
        self.jobs_on_two_nodes = []

    def weighted_actions(self):
        return {
            self.submit: 2,
            self.submit_on_two_nodes: 1,
            self.update: 2,
            self.update_cpus: 1,
            self.interrupt: 1,
            self.book: 0.7,
            self.unbook: 0.1,
        }

    def submit(self):
        pick, now = self.chance.choice, self.cluster.now
        needs = pick([{}, {"functions": {"C": 1}}, {"device_type": "emu"}, {"exclusive": True}])
        condition = pick([{}, {"begin": now + 2}, {"start_by": now + 1}, {"singleton": True, "name": "only"}])
        ending = pick([{"time_limit": 1}, {"time_limit": 1, "signal": "USR1@500ms"}, {"evictable": True}])
        own = {"reservation": pick(self.booked[-2:])} if self.booked and self.chance.random() < 0.5 else {}
        spec = JobSpec(command=("job",), folder="/", **needs, **condition, **ending, **own)
        with suppress(Refused, BadInput):  # The reservation may be over.
            self.single_jobs.append(self.cluster.submit_spec(spec, Behaviour(pick([0.01, 0.3, 2])), "user").id)

    def submit_on_two_nodes(self):
        pick = self.chance.choice
        needs = pick([{}, {}, {"gpus": 0.5}, {"functions": {"C": 1}}, {"exclusive": True}])
        ending = pick([{}, {"time_limit": 1}, {"evictable": True}, {"retries": 1}, {"rerun": False}])
        tasks = {"count": 2, "nodes": 2, "most_nodes": 2}
        spec = JobSpec(command=("job",), folder="/", gang=2, tasks=tasks, **needs, **ending)
        job = self.cluster.submit_spec(spec, Behaviour(pick([0.01, 0.3, 2]), pick([0, 0, 0, 1])), "user").id
        self.jobs_on_two_nodes.append(job)
        self.jobs += [job, f"{job}.1"]

    def update(self):
        pick = self.chance.choice
        changes = [{"priority": 2}, {"time_limit": pick([None, 0.1, 5])}, {"retries": 2}, {"cpus": 1}, {"estimate": 1}]
        changes += [{"tolerate": ("hot",)}, {"evictable": True}, {"memory_bytes": 2**28, "name": "updated"}]
        with suppress(Refused, BadInput):
            self.cluster.update(pick(self.jobs), by_operator=self.chance.random() < 0.2, **pick(changes))

    def update_cpus(self):
        if not self.single_jobs:
            return
        job, cpus = self.chance.choice(self.single_jobs[-4:]), self.chance.choice([0.25, 0.5, 0.75])
        with suppress(Refused, BadInput):
            results = [group.result for group in self.cluster.update(job, cpus=cpus).groups]
            self.updated_cpus.pop(job, None)
            if results == ["changed"] and not self.cluster.job(job).spec.exclusive:
                self.updated_cpus[job] = cpus, self.cluster.job(job).attempt_count

    def interrupt(self):
        pick = self.chance.choice
        action = pick([{"action": "requeue"}, {"action": "hold", "stop": True}, {"action": "signal", "signal": "USR1"}])
        command = ChangeMatchingJobs(filter=JobFilter(job=pick(self.jobs + self.single_jobs)), user="user", **action)
        with suppress(Refused):
            self.cluster.ask(command)

    def book(self):
        pick, name = self.chance.choice, f"booking{len(self.booked)}"
        when = {"start": self.cluster.now + pick([0.5, 3, 10]), "duration": pick([1, 5, 20])}
        with suppress(Refused, BadInput):  # It may overlap another, or its node may be unreachable.
            self.cluster.add_reservation(name, **when, release_after=pick([None, 2]), **pick(BOOKINGS))
            self.booked.append(name)

    def unbook(self):
        if self.booked:
            with suppress(Refused):
                self.cluster.remove_reservation(self.chance.choice(self.booked))

    def check(self):
        self._check_updates()
        self._check_start_conditions()
        self._check_reservations()
        self._check_jobs_on_two_nodes()

    def _check_jobs_on_two_nodes(self):
        for job in self.jobs_on_two_nodes:
            first, second = self.cluster.job(job), self.cluster.job(f"{job}.1")
            assert (first.state, first.attempt_count) == (second.state, second.attempt_count), "a gang split"
            runs = [run for run in self.cluster.executions if run.job in (first.id, second.id)]
            places = [(run.attempt, run.allocation.node) for run in runs]
            assert len(set(places)) == len(places), "a job on two nodes was given one node twice"
            if first.state == "succeeded":
                last = [run for run in runs if run.attempt == first.attempt_count]
                assert (len(last), second.attempts[-1].exit_code) == (2, 0), "a job succeeded without one of its nodes"

    def _check_updates(self):
        for run in (run for run in self.cluster.executions if run.job in self.updated_cpus):
            cpus, earlier_attempts = self.updated_cpus[run.job]
            assert run.attempt <= earlier_attempts or run.allocation.cpus == cpus, "an accepted update was lost"

    def _check_start_conditions(self):
        specs = {job: self.cluster.job(job).spec for job in self.single_jobs}
        runs = [run for run in self.cluster.executions if run.job in specs]
        assert all(run.start >= (specs[run.job].begin or 0) - 1e-6 for run in runs), "a job started before its time"

    def _check_reservations(self):
        """The scheduler's own events give the order, since a worker may hear of them much later."""
        ended = Counter(event.reservation.name for event in self.cluster.published(ReservationEnded))
        assert ended == dict.fromkeys(self.booked, 1), "a reservation has no one ending"
        active = {}
        for event in self.cluster.published((ReservationAdded, ReservationChanged, ReservationEnded, JobsAssigned)):
            if isinstance(event, JobsAssigned):
                self._check_assignment(event, active)
                continue
            active.pop(event.reservation.name, None)
            if event.reservation.state == "active":
                active[event.reservation.name] = event.reservation
            for one, other in combinations(active.values(), 2):
                shared = any(other.holds(device.node, device.name) for device in one.devices)
                shared |= not set(one.nodes).isdisjoint(other.all_nodes)
                assert not shared, "two reservations hold one resource"

    def _check_assignment(self, event, active):
        for job in (run.job for batch in event.batches for run in batch.runs):
            own = self.cluster.job(job).spec.reservation
            assert own is None or own in active, "a job was assigned outside its reservation's time"
            others = (reservation for name, reservation in active.items() if name != own)
            assert not any(one.holds_part_of(event.allocation) for one in others), "a job was given booked resources"
