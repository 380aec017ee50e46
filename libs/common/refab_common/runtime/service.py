"""One term of a service as leader: take every input that is ready, step, commit, publish, reply."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from nats.aio.client import Client
from pydantic import ValidationError
from sqlalchemy import MetaData

from refab_common.batching import BURST_GAP_SECONDS
from refab_common.bus.publisher import Publisher
from refab_common.bus.readers import Reader, StreamReader
from refab_common.bus.responder import Answer, answering
from refab_common.bus.streams import CONTROL_STREAM, Session, keep_sessions
from refab_common.bus.wire import Numbering, Span, speaks_for_itself, type_in, unpack
from refab_common.compat import StrictTaskGroup
from refab_common.contracts.base import Command, Event, Model, Notice
from refab_common.contracts.health import GetVitals, Vitals
from refab_common.contracts.requests.runtime import BadEvent, BadEvents, ListSetAside
from refab_common.contracts.watching import GetMetrics, Metrics
from refab_common.core import Core, Input, Snapshot, StepRaised, Tick, handlers_of, handles
from refab_common.errors import DatabaseAway, LeadershipLost, RefabError, Unreachable
from refab_common.recording import Recorder
from refab_common.runtime.clock import Clock
from refab_common.runtime.database_health import Standby, database_vitals
from refab_common.runtime.health import keep_health_file_fresh, running_version, vitals_of
from refab_common.runtime.metrics import MetricCounters
from refab_common.runtime.steps import Batch
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import open_database
from refab_common.storage.store import LEASE_SECONDS, Commit, Position, Store, Term

AnyCore = TypeVar("AnyCore", bound=Core)
Method = TypeVar("Method", bound=Answer)
SessionTask = Callable[[Session], Coroutine[Any, Any, None]]

APPLIED, SENT, SNAPSHOT = "runtime-applied", "runtime-sent", "runtime-snapshot"
INBOX_LIMIT = 5000
TIDY_SECONDS = 30.0

log = logging.getLogger(__name__)


def handles_unlocked(method: Method) -> Method:
    """Like `handles`, for a query that runs outside the commit lock. `Service` explains the rules."""
    method.is_unlocked = True  # type: ignore[attr-defined]
    return handles(method)


class Service(Generic[AnyCore]):
    """The runtime around one core for one term as leader. It owns the core, the database and the bus connections.

    A subclass adds effects (`perform`), background work (`attend`) and queries. There are two kinds of query:

    - A method marked `@handles` runs under the commit lock. It may read the core and the database together, but no
      command or event is processed until it returns, so it must be quick.
    - A method marked `@handles_unlocked` runs outside that lock, and may be slow. It reads the archive tables with
      `await self.database.read(work)`, which uses a second connection and, for SQLite, a thread. `work` must not touch
      the core. If the method also needs the core, it first copies what it needs inside
      `async with self.committed_state():`. Commits can happen between the two reads, so a record that was copied from
      the core may also be found in the archive.

          @handles_unlocked
          async def count_archived(self, query: CountArchived) -> Count:
              return Count(jobs=await self.database.read(lambda connection: connection.scalar(COUNT_JOBS)))
    """

    stream: ClassVar[str] = CONTROL_STREAM
    history: ClassVar[MetaData] = MetaData()
    migrations: ClassVar[Sequence[Path]] = ()

    tasks: asyncio.TaskGroup
    """Owns the term's background work, so that a task that fails ends the term."""
    client: Client
    """For asking other services. It is there once `ready` is set."""

    def __init__(self, core: AnyCore, settings: RuntimeSettings, name: str | None = None) -> None:
        self.core, self.settings, self.name = core, settings, name or core.name
        self.folder = settings.folder_of(self.name)
        self.database = open_database(settings.database_url, self.name, self.folder)
        self.committed = asyncio.Condition()
        """Whoever holds it sees only committed state. It is notified after each commit."""
        self.ready = asyncio.Event()
        self._store = Store(self.database, self.name, self.history.tables)
        self._wanted = {kind.type for kind in core.handlers if issubclass(kind, Event)}
        self._inbox: list[Input] = []
        self._askers: list[tuple[Input, asyncio.Future[Model | RefabError]]] = []
        self._arrived, self._drained = asyncio.Event(), asyncio.Event()
        self._uncommitted = self._burst = False
        self._last_command = 0.0
        self._tally = MetricCounters()
        self.clock = Clock()
        self._standby = Standby(self.database, settings)
        running_version()

    def perform(self, effects: list[object]) -> None:
        """Start the effects of a commit. Their results come back through `notify`."""

    async def prepare(self) -> None:
        """Runs before the first event is read."""

    async def attend(self) -> None:
        """Background work for the whole term."""

    async def leave(self) -> None:
        """Runs when the process is told to stop, while the service still works."""

    def session_tasks(self) -> list[SessionTask]:
        """Background work that starts afresh with each connection to the bus."""
        return []

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        return StreamReader(self.stream, position, applied, self.deliver)

    def notify(self, *notices: Notice) -> None:
        self._inbox += map(Input, notices)
        self._arrived.set()

    @asynccontextmanager
    async def committed_state(self) -> AsyncIterator[None]:
        """Holds the commit lock, so that the core shows only what has been committed."""
        async with self.committed:
            try:
                yield
            finally:
                if self._uncommitted:  # A commit failed. Even a refusal, such as "no such job", could now be wrong.
                    raise Unreachable(f"the {self.name} is reloading its state")

    async def until(self, condition: Callable[[], object], seconds: float) -> None:
        """For a holder of `committed`: wait until a commit makes the condition true, or the time is up."""
        if seconds and not condition():
            self._last_command = 0
            self._publisher.flush()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.committed.wait_for(condition)

    @handles
    async def list_set_aside(self, query: ListSetAside) -> BadEvents:
        events = list(self.core.set_aside.values())[:200]
        return BadEvents(events=tuple(bad.model_copy(update={"data": bad.data[:2000]}) for bad in events))

    @handles
    async def get_metrics(self, query: GetMetrics) -> Metrics:
        return self._tally.metrics(len(self._inbox), len(self.core.set_aside))

    @handles
    async def get_vitals(self, query: GetVitals) -> Vitals:
        return vitals_of(self.folder, set_aside=len(self.core.set_aside), **await database_vitals(self.database))

    async def run(self) -> None:
        """Returns only by an exception. After a failed commit the state in memory is void, and so is this object."""
        try:
            await self.database.migrate(self.migrations, self.history, self.core.kinds)
            term = await self._await_lease()
            try:
                await self._lead(term)
            finally:
                with suppress(DatabaseAway, LeadershipLost, TimeoutError):
                    await asyncio.wait_for(self._store.give_up_lease(), 1)
        finally:
            await self.database.close()

    async def _await_lease(self) -> Term:
        if not (term := await self._store.take_lease()):
            log.info("another %s holds the lease; standing by", self.name)
        while not term:
            await self._standby.show_life()
            await asyncio.sleep(LEASE_SECONDS / 12)
            await self.database.check_revisions(self.migrations)  # The leader may have been upgraded meanwhile.
            term = await self._store.take_lease()
        return term

    async def _lead(self, term: Term) -> None:
        async with StrictTaskGroup() as tasks:
            self.tasks = tasks
            tasks.create_task(self._keep_lease())
            snapshot = await self._store.load()
            self.source, self.clock = term.source, Clock(term.last_at)
            self._numbering = Numbering(term.source, term.last_number)
            self._numbering.last_to = {target: int(last) for target, last in snapshot.get(SENT, {}).items()}
            applied = {source: int(last) for source, last in snapshot.get(APPLIED, {}).items()}
            self._reader, self._stored_position = self.make_reader(term.position, applied), term.position
            self._publisher = Publisher(self._store, self._numbering)
            self._recorder = Recorder(self.core, self._numbering)
            self._snapshot_at = float(snapshot.get(SNAPSHOT, {}).get("at", 0))
            await self._take_inputs(first=partial(self._start, snapshot, term.away))
            del snapshot
            log.info("%s leads", term.source)

            tasks.create_task(self._loop())
            await self.prepare()
            tasks.create_task(self._tidy())
            tasks.create_task(self._take_snapshots())
            tasks.create_task(self.attend())
            session_tasks = [
                lambda session: self._reader.run(session, self._room),
                self._publisher.run,
                *self.session_tasks(),
            ]
            tasks.create_task(keep_sessions(self.settings, self.name, *session_tasks))
            async with answering(self.settings, self.name, self._answers(), as_leader=True) as self.client:
                self.ready.set()
                await keep_health_file_fresh(self.settings, lambda: self.client.is_connected)

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 3)
            await self._store.renew_lease()

    async def _be_sure_of_the_lease(self) -> None:
        """A leader that wakes from a pause may have been deposed, and must not answer from its old state."""
        while not self._store.surely_leads:
            await asyncio.sleep(0.02)

    async def _tidy(self) -> None:
        while True:
            await asyncio.sleep(TIDY_SECONDS)
            await self._store.prune_outbox(self._publisher.confirmed, self.clock.now() - self.settings.outbox_retention)
            if self._reader.position != self._stored_position:
                # Skipped messages cause no commit, and a restart should not read them all again.
                await self._take_inputs(store_position=True)

    def _start(self, stored: Snapshot, away: float, batch: Batch) -> None:
        state = {kind: records for kind, records in stored.items() if kind in self.core.kinds}
        if is_due := self._until_snapshot() <= 0:
            self._note_snapshot(batch.commit)
        batch.restore(state, publish=is_due, away=away)

    def _until_snapshot(self) -> float:
        interval = min(self.settings.snapshot_interval, self.settings.event_retention / 4 or math.inf)
        return interval - abs(self.clock.now() - self._snapshot_at)

    def _note_snapshot(self, commit: Commit) -> None:
        self._snapshot_at, commit.records[SNAPSHOT, "at"] = commit.at, str(commit.at)

    async def _take_snapshots(self) -> None:
        while True:
            await asyncio.sleep(max(0.1, min(self._until_snapshot(), 600)))
            if self._until_snapshot() <= 0:
                await self._take_inputs(first=self._snapshot)

    def _snapshot(self, batch: Batch) -> None:
        """The core is rebuilt from it, so that it goes on exactly as a replay that starts here will."""
        if self.core.is_restorable():
            self._note_snapshot(batch.commit)
            batch.restore(self.core.snapshot(), publish=True)
            batch.effects.clear()  # None was cut short.

    def deliver(self, subject: str, span: Span, data: bytes) -> None:
        if (kind := type_in(subject)) not in self._wanted:
            return
        try:
            for number, envelope in enumerate(unpack(kind, data), span.first):
                if speaks_for_itself(span.source, envelope.data):
                    self._inbox.append(Input(envelope.data, f"{span.source}/{number}"))
                else:
                    log.warning("skipped a %s from %s, which is about another node", kind, span.source)
            self._arrived.set()
        except ValidationError as error:
            text = data[:10_000].decode(errors="replace").replace("\0", "")
            problem = f"malformed: {error.errors()[0]['msg']}"
            self.notify(StepRaised(event=BadEvent(id=span.id, type=kind, data=text, error=problem, at=time.time())))

    async def _room(self) -> None:
        while len(self._inbox) > INBOX_LIMIT:
            self._drained.clear()
            await self._drained.wait()

    async def _loop(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            timer = None
            if (deadline := self.core.next_deadline()) is not None:
                wait = deadline - self.clock.now()
                # A timeout must not fire while the event that would prevent it is still unread.
                if wait <= 0 and self._reader.caught_up:
                    self.notify(Tick())
                else:
                    timer = loop.call_later(wait if wait > 0 else 0.1, self._arrived.set)
            await self._arrived.wait()
            self._arrived.clear()
            if timer:
                timer.cancel()
            if self._inbox:
                await self._take_inputs()
                await asyncio.sleep(0)

    async def _take_inputs(self, store_position: bool = False, first: Callable[[Batch], None] | None = None) -> None:
        async with self.committed:
            inputs, askers, self._inbox, self._askers = self._inbox, self._askers, [], []
            self._drained.set()
            commit = Commit(at=round(self.clock.now(), 6), position=self._reader.position)
            progress = self._reader.take_progress()
            batch = Batch(self._recorder, commit, self._store.load)
            self._uncommitted = True
            if first:
                first(batch)
            await batch.take(inputs)
            if commit.packets or store_position:
                await self._commit(commit, progress)
            else:
                self._reader.keep_progress(progress)
            self._uncommitted = False
            self.committed.notify_all()
        if commit.packets:
            self._publisher.offer(commit.packets, gather=self._in_a_burst(bool(askers)))
            self.perform(batch.effects)
        for taken, asker in askers:
            if not asker.done():
                asker.set_result(batch.replies[taken.id])

    def _in_a_burst(self, took_commands: bool) -> bool:
        """Whether commands are coming back to back, from a caller that is not waiting for their outcome."""
        now = time.monotonic()
        if took_commands:
            self._burst, self._last_command = now < self._last_command + BURST_GAP_SECONDS, now
        return self._burst and now < self._last_command + BURST_GAP_SECONDS

    async def _commit(self, commit: Commit, progress: dict[str, int]) -> None:
        commit.last_number = self._numbering.last
        causes = self._recorder.take_causes() if commit.packets else {}
        commit.causes = causes if self.stream == CONTROL_STREAM else {}
        commit.records |= {(APPLIED, source): str(last) for source, last in progress.items()}
        commit.records |= {(SENT, target): str(last) for target, last in self._numbering.take_targets().items()}
        await self._store.commit(commit)
        self._stored_position = commit.position
        self._tally.note_commit(commit.packets, self.clock.now() - commit.at)

    def _answers(self) -> dict[Any, Answer]:
        commands = {kind: self._command for kind in self.core.handlers if issubclass(kind, Command)}
        return commands | {kind: self._query(method) for kind, method in handlers_of(self).items()}

    async def _command(self, command: Command[Any]) -> Model:
        await self._be_sure_of_the_lease()  # A refusal commits nothing, so no fence would stop it.
        taken, reply = Input(command), asyncio.Future[Model | RefabError]()
        self._inbox.append(taken)
        self._askers.append((taken, reply))
        self._arrived.set()
        if isinstance(result := await reply, RefabError):
            raise result
        return result

    def _query(self, method: Answer) -> Answer:
        async def answer(query: Any) -> Model:
            await self._be_sure_of_the_lease()
            if hasattr(method, "is_unlocked"):
                return await method(query)
            async with self.committed_state():
                return await method(query)

        return answer
