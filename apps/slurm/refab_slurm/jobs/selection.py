"""Finds the jobs that a command's ids and filters select."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from refab_common.errors import BadInput, NotFound
from refab_common.indexes import Indexes
from refab_common.slurm.lists import expand_hosts
from refab_slurm.gateway import Gateway, Json
from refab_slurm.jobs.job import SlurmJob
from refab_slurm.jobs.states import STATE_CODES, refab_states
from refab_slurm.options import CommandLine
from refab_slurm.site import Site

MIN_JOB_AGE = 300
"""For how many seconds `squeue` and `scontrol show job` still list a job that has ended."""
LARGEST_LISTED_ARRAY = 500
"""If more of an array's jobs wait or are cancelled, their indexes are worked out from those of its other jobs."""
MOST_IDS = 100_000
NO_OPTIONS = CommandLine({}, [], [])


class JobId(NamedTuple):
    job: str
    """It is `42`, `42_7`, or the integer id of a job of an array. The gateway takes all of these."""
    step: str = ""


def parse_job_ids(texts: Iterable[str]) -> list[JobId]:
    """Reads lists such as `41,42_7,43_[1-3,5],44.batch`. As in Slurm, a dot begins the name of a step."""
    ids: list[JobId] = []
    for item in re.findall(r"(?:[^\s,\[]|\[[^\]]*\]?)+", ",".join(texts)):
        match = re.fullmatch(r"([0-9]{1,18})(?:_(?:\*|([0-9]{1,10})|\[([0-9,:-]+)(?:%[0-9]+)?\]))?(?:\.(\w+))?", item)
        if not match:
            raise BadInput(f"Invalid job id {item}; write it like 42, 42_7 or 42_[1-5]")
        number, index, ranges, step = match.groups("")
        indexes = Indexes.parse(index or ranges) if index or ranges else Indexes()
        if len(ids) + len(indexes) > MOST_IDS:
            raise BadInput(f"{item} names over {MOST_IDS} jobs; give the array's id alone")
        ids += [JobId(f"{number}_{one}", step) for one in indexes] or [JobId(number, step)]
    return list(dict.fromkeys(ids))


class JobSelection:
    """The filters of one command. An empty collection allows any value.

    It takes them from the options `user`, `name`, `account`, `partition`, `nodelist`, `qos` and `reservation`.
    """

    def __init__(self, gateway: Gateway, line: CommandLine = NO_OPTIONS, states: Collection[str] = STATE_CODES) -> None:
        self._gateway = gateway
        self.site = Site(gateway)
        self.states = states
        self.users = {gateway.user_named(name) for name in line.items_of("user")}
        if "me" in line.options:
            self.users = {gateway.user["name"]}
        self.names = set(line.items_of("name"))
        self.accounts = set(line.items_of("account"))
        self.partitions = {self.site.partition_named(name) for name in line.items_of("partition")}
        self.nodes = set(expand_hosts(line.options.get("nodelist", "")))
        self.qos_names = {self.site.qos_named(name) for name in line.items_of("qos")}
        self.reservations = set(line.items_of("reservation"))
        self.active_since: float | None = None
        """Leaves out the jobs that had ended before this time, unless they are asked for by id."""
        self.max_attempts = 1
        self.unknown_ids: list[str] = []
        """The ids that `find` was given and that no job has."""

    def find(self, ids: Sequence[str] = (), fold: bool = True) -> list[SlurmJob]:
        """Returns the jobs in the order of their ids. With `fold`, an array's jobs that wait for one reason are one."""
        if not refab_states(self.states):
            return []
        jobs: dict[str, SlurmJob] = {}
        for id in ids:
            try:
                jobs |= {job.id: job for job in self._list(id, fold)}
            except NotFound:
                self.unknown_ids.append(id)
        if not ids:
            # The gateway's filter keeps an array whole for as long as any of its jobs is active.
            since = self.active_since or 0
            jobs = {job.id: job for job in self._list(None, fold) if (job.end_time or since) >= since}
        matching = list(filter(self._matches, jobs.values()))
        return sorted(_fold_waiting(matching) if fold else matching, key=lambda job: (job.number, job.indexes.ranges))

    def _matches(self, job: SlurmJob) -> bool:
        filters = (
            (self.users, job.user),
            (self.names, job.name),
            (self.accounts, job.account),
            (self.reservations, job.reservation),
        )
        if self.partitions and self.partitions.isdisjoint(job.partitions):
            return False
        if self.qos_names and job.qos not in self.qos_names:
            return False
        if self.nodes and self.nodes.isdisjoint(job.nodes):
            return False
        return job.state in self.states and all(not wanted or value in wanted for wanted, value in filters)

    def _pages(self, states: Iterable[str], **query: object) -> Iterator[Json]:
        return self._gateway.pages("/jobs", "jobs", state=",".join(states), max_attempts=self.max_attempts, **query)

    def _list(self, id: str | None, fold: bool) -> Iterator[SlurmJob]:
        # The gateway can apply a filter that has one value, which keeps its replies short.
        only = {
            field: min(wanted) for field, wanted in (("user", self.users), ("name", self.names)) if len(wanted) == 1
        }
        since = None if id else self.active_since
        for entry in self._pages(refab_states(self.states), job=id, fold=True, active_since=since, **only):
            if entry["counts"]:
                with suppress(NotFound):  # The array has just expired.
                    yield from self._jobs_of_array(entry, fold)
            else:
                yield SlurmJob(entry, self.site)

    def _jobs_of_array(self, array: Json, fold: bool) -> list[SlurmJob]:
        """If most of a large array has never started, that part becomes one entry, and only the rest is listed."""
        counts: dict[str, int] = array["counts"]
        states = refab_states(self.states)
        commonest = max(("pending", "held", "cancelled"), key=counts.__getitem__)
        is_large = counts[commonest] > max(LARGEST_LISTED_ARRAY, sum(counts.values()) / 2)
        if not (fold and is_large and commonest in states and array["spec"]["array"]):
            return self._listed_jobs(array, states)
        listed = self._listed_jobs(array, [state for state in counts if state != commonest])
        listed += self._listed_jobs(array, [commonest], tried=True)
        rest = Indexes.parse(array["spec"]["array"].partition("%")[0])
        rest -= Indexes.of(job.indexes.ranges[0] for job in listed)
        if rest:
            listed.append(SlurmJob(self._gateway.get(f"/jobs/{array['id']}.{rest.ranges[-1][1]}"), self.site, rest))
        return listed

    def _listed_jobs(self, array: Json, states: list[str], tried: bool = False) -> list[SlurmJob]:
        """`tried` leaves out the jobs that were never given to a worker."""
        jobs = list(self._pages(states, job=array["id"], compact=True, tried=tried))
        for job in jobs:
            job["spec"]["array"] = array["spec"]["array"]  # A compact page has it only once.
        return [SlurmJob(job, self.site) for job in jobs]


def _fold_waiting(jobs: Iterable[SlurmJob]) -> list[SlurmJob]:
    groups: dict[object, list[SlurmJob]] = {}
    for job in jobs:
        can_be_folded = job.indexes and job.state == "PENDING" and not job.restarts
        groups.setdefault((job.number, job.reason) if can_be_folded else job.id, []).append(job)
    return [
        SlurmJob(group[0].json, group[0].site, Indexes.of(part for job in group for part in job.indexes.ranges))
        for group in groups.values()
    ]
