"""The scheduler's process: it runs the core, carries out the core's effects, and answers queries about jobs."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection

from refab_common.bus.rpc import ask
from refab_common.bus.streams import Session
from refab_common.contracts.jobs import Job
from refab_common.contracts.requests import scheduler as requests
from refab_common.contracts.requests.accelerator import Files
from refab_common.contracts.requests.accounting import AccountingPage, GetAccounting
from refab_common.contracts.requests.admission import EarlierReplies, FindEarlierReplies
from refab_common.contracts.requests.job_tokens import GetRunningAttempt, RunningAttempt
from refab_common.contracts.requests.python_calls import AwaitCalls, CallChanges
from refab_common.contracts.requests.queue import ListQueue, QueuePage
from refab_common.contracts.reservations import ListReservations, Reservations
from refab_common.contracts.transfers import GetAssignedJob, ListListingsInUse
from refab_common.contracts.watching import Activity, GetActivity, SearchJobs
from refab_common.core import handles
from refab_common.errors import RefabError, Refused
from refab_common.runtime.process import serve_terms
from refab_common.runtime.service import Service, SessionTask, handles_unlocked
from refab_common.settings import RuntimeSettings, from_environment
from refab_common.submission.job_size import fitted
from refab_scheduler.adapters import archive, waiting
from refab_scheduler.adapters.accounting.keeper import AccountKeeper
from refab_scheduler.adapters.activity import ThroughputMeter, activity
from refab_scheduler.adapters.expiry import ExpirySettings, keep_expiring
from refab_scheduler.adapters.image_files import ImageFileReader
from refab_scheduler.adapters.policy_loader import find_policy, load_profile
from refab_scheduler.adapters.search import Search
from refab_scheduler.domain.allocations.early import BusDisconnected
from refab_scheduler.domain.core import SchedulerCore
from refab_scheduler.domain.jobs.image_reads import ReadImageFile
from refab_scheduler.domain.queries.python_calls import CallQuery
from refab_scheduler.domain.queries.unsuccessful import start_unsuccessful
from refab_scheduler.domain.queries.views import STATES, ArchiveRead, ArchiveViews, JobViews
from refab_scheduler.domain.settings import SchedulerSettings

Result = TypeVar("Result")

UNLOCKED_TRIES = 3
FEW_JOBS = 5
"""Reading this many rows by their keys takes less time than handing the read to another connection."""


class Scheduler(Service[SchedulerCore]):
    """The service around `SchedulerCore`. Commands and events go straight to the core; the methods here are queries."""

    archive_tables = archive.metadata
    migrations = (Path(__file__).parent / "migrations",)

    async def _view(self, answer: Callable[[JobViews], Result]) -> Result:
        """Answers a query from the views. The caller must hold the commit lock, as methods marked `handles` do."""
        return await self.database.run(
            lambda connection: answer(self.core.views(archive.SqlArchive(connection), self.clock.now()))
        )

    async def _read(self, start: Callable[[JobViews], ArchiveRead[Result]]) -> Result:
        """Runs the first half of a query under the commit lock, and its read of the archive while the core works on.

        A rescue between the two halves takes jobs out of the archive, so that neither half may have seen them. The
        query is then repeated. The last try keeps the lock, so that a stream of rescues cannot delay it for ever.
        """
        for _ in range(UNLOCKED_TRIES):
            async with self.committed_state():
                read = await self._view(start)
                rescues = self.core.rescues.count
            try:
                result = await self.database.read(partial(_read_archive, read))
            except RefabError:
                if self.core.rescues.count == rescues:
                    raise
            else:
                if self.core.rescues.count == rescues:
                    return result
        async with self.committed_state():
            return await self.database.run(partial(_read_archive, await self._view(start)))

    @cached_property
    def _meter(self) -> ThroughputMeter:
        return ThroughputMeter()

    @cached_property
    def _image_files(self) -> ImageFileReader:
        return ImageFileReader(
            lambda query: ask(self.client, query, retry_timeout=0), self.core.image_reads.is_under_way
        )

    @cached_property
    def _accounts(self) -> AccountKeeper:
        return AccountKeeper(self, self.core.store, self.core.allocations, self.core.accounts)

    def perform(self, effects: list[object]) -> None:
        self._meter.note(time.time(), self.core.store.counters)
        for effect in effects:
            if isinstance(effect, ReadImageFile):
                self.tasks.create_task(self._read_image_file(effect))

    async def _read_image_file(self, effect: ReadImageFile) -> None:
        await self.ready.wait()
        self.notify(await self._image_files.read(effect))

    def session_tasks(self) -> list[SessionTask]:
        return [self._report_disconnection]

    async def _report_disconnection(self, session: Session) -> None:
        try:
            await asyncio.Future()
        finally:
            self.notify(BusDisconnected())

    async def run_background_work(self) -> None:
        self.tasks.create_task(self._accounts.keep_folding())
        await self._accounts.count_stored_jobs()
        await keep_expiring(self.database, self.committed, from_environment(ExpirySettings))

    @handles_unlocked
    async def find_expired_jobs(self, query: requests.FindExpiredJobs) -> requests.ExpiredJobs:
        gone = await self._read(lambda views: views.start_expired_among(query.submissions))
        return requests.ExpiredJobs(submissions=tuple(gone))

    @handles
    async def find_earlier_replies(self, query: FindEarlierReplies) -> EarlierReplies:
        return self.core.keys.earlier_replies(query, self.clock.now())

    @handles
    async def get_job(self, query: requests.GetJob) -> Job:
        return fitted(await self._view(lambda views: views.latest(query.job)))

    @handles
    async def find_by_slurm_id(self, query: requests.FindBySlurmId) -> requests.FoundId:
        return requests.FoundId(id=await self._view(lambda views: views.id_for_slurm_id(query.slurm_id)))

    @handles_unlocked
    async def list_attempts(self, query: requests.ListAttempts) -> requests.AttemptPage:
        return await self._read(lambda views: views.start_attempt_page(query))

    @handles
    async def get_assigned_job(self, query: GetAssignedJob) -> Job:
        return await self._view(lambda views: views.assigned(query))

    @handles
    async def get_running_attempt(self, query: GetRunningAttempt) -> RunningAttempt:
        # A restore can bring back users who were removed since the backup, whose jobs must not regain their rights.
        if self.core.recovery.is_from_before_restore(query.ticket):
            raise Refused(f"that attempt of job {query.job} began before the restore")
        return await self._view(lambda views: views.running_attempt(query))

    @handles_unlocked
    async def list_jobs(self, query: requests.ListJobs) -> requests.JobPage:
        return await self._read(lambda views: views.start_page(query))

    @handles_unlocked
    async def search_jobs(self, query: SearchJobs) -> requests.JobPage:
        return await self._read(lambda views: Search(query, self.core.store).start(views))

    @handles_unlocked
    async def get_accounting(self, query: GetAccounting) -> AccountingPage:
        return await self._accounts.page(query)

    @handles
    async def list_queue(self, query: ListQueue) -> QueuePage:
        return await self._view(lambda views: self.core.start_order(views).page(query))

    @handles
    async def get_activity(self, query: GetActivity) -> Activity:
        throughput = self._meter.throughput(time.time())
        return await self._view(lambda views: activity(views, self.core.queues.by_id.values(), query, throughput))

    @handles_unlocked
    async def find_rescuable(self, query: requests.FindRescuable) -> requests.RescueJobs:
        return await self._read(lambda views: views.start_rescuable(query))

    @handles_unlocked
    async def find_unsuccessful(self, query: requests.FindUnsuccessful) -> requests.Unsuccessful:
        return await self._read(lambda views: start_unsuccessful(views, query))

    @handles
    async def count_jobs(self, query: requests.CountJobs) -> requests.Counts:
        return await self._view(JobViews.totals)

    @handles
    async def explain_job(self, query: requests.ExplainJob) -> requests.Explanation:
        return await self._view(lambda views: views.reasons.explain(views.latest(query.job)))

    @handles
    async def list_namespaces(self, query: requests.ListNamespaces) -> requests.Namespaces:
        return requests.Namespaces(namespaces=self.core.namespaces.views())

    @handles
    async def list_reservations(self, query: ListReservations) -> Reservations:
        return Reservations(reservations=self.core.advance_reservations.listed(query.ended))

    @handles
    async def list_listings_in_use(self, query: ListListingsInUse) -> Files:
        """A listing is a file in the file store that names the files of a job's inputs, outputs or checkpoint."""
        store = self.core.store
        used = {one.spec.stored_inputs for one in store.submissions.values()}
        used |= {one.spec.call.files for one in store.submissions.values() if one.spec.call}
        for job in store.records.values():
            used |= {job.attempts[-1].outputs if job.attempts else None, job.checkpoint}
        return Files(digests=tuple(sorted(one for one in used if one and one > query.after)[:5000]))

    @handles
    async def get_policy(self, query: requests.GetPolicy) -> requests.PolicyView:
        return self.core.plugins.profile.view

    @handles_unlocked
    async def await_jobs(self, query: requests.AwaitJobs) -> requests.Progress:
        async with self.committed_state():
            condition = waiting.all_settled(self.core.store, query.jobs)
            keys = waiting.submission_keys(query.jobs)
            commit = await self.until(condition, query.patience, keys, query.until_change)
            if commit and len(query.jobs) == 1 and (job := waiting.job_archived_by(commit, query.jobs[0])):
                return requests.Progress(jobs=dict.fromkeys(STATES, 0) | {job.state: 1}, settled=True)
            if len(query.jobs) <= FEW_JOBS:
                return await self._view(lambda views: views.progress(query.jobs))
        return await self._read(lambda views: views.start_progress(query.jobs))

    @handles
    async def await_calls(self, query: AwaitCalls) -> CallChanges:
        calls = CallQuery(self.core.store, query)
        if query.patience and not calls.has_changes:
            await self.until(lambda: False, query.patience, set(map(str, query.calls)), until_change=True)
            calls = CallQuery(self.core.store, query)
        return await self._view(lambda views: calls.changes(views.archive))

    @handles
    async def await_job(self, query: requests.AwaitJob) -> Job:
        """A job that ends during the wait is taken from the commit that ended it, which saves an SQL read."""
        condition = waiting.settled_or_attempt_ended(self.core.store, query)
        commit = await self.until(condition, query.patience, waiting.submission_keys([query.job]))
        just_ended = waiting.job_archived_by(commit, query.job) if commit else None
        return fitted(just_ended or await self._view(lambda views: views.latest(query.job)))


def _read_archive(read: ArchiveRead[Result], connection: Connection) -> Result:
    return read(ArchiveViews(archive.SqlArchive(connection)))


async def serve(stop: asyncio.Event) -> None:
    settings, runtime = from_environment(SchedulerSettings), from_environment(RuntimeSettings)
    profile = load_profile(find_policy(settings.policy))
    await serve_terms(lambda: Scheduler(SchedulerCore(settings, profile), runtime), stop)
