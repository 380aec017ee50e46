"""Runs one term of a service as leader: it takes the waiting inputs, steps the core, commits, publishes and replies.

A *term* is the time for which one process leads a service without an interruption. A *source* is a service or a worker
that numbers its events without a gap. A *packet* is one message with one or more events, and its
*span* is the header that gives their source and numbers. A *session* is one connection to the bus, which ends instead
of reconnecting.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Hashable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from nats.aio.client import Client
from pydantic import ValidationError
from sqlalchemy import MetaData

from refab_common.batching import BURST_GAP_SECONDS
from refab_common.bus.pausing_reader import PausingReader
from refab_common.bus.publisher import Publisher
from refab_common.bus.readers import Reader, StreamReader
from refab_common.bus.responder import Answer, answering
from refab_common.bus.step_publisher import StepPublisher
from refab_common.bus.streams import CONTROL_STREAM, Session, keep_sessions
from refab_common.bus.wire import Numbering, Span, speaks_for_itself, type_in, unpack
from refab_common.compat import StrictTaskGroup
from refab_common.contracts.base import Command, Done, Event, Model, Notice
from refab_common.contracts.health import GetVitals, Vitals
from refab_common.contracts.requests.runtime import BadEvent, BadEvents, ListSetAside, PublishStepRecords
from refab_common.contracts.watching import GetMetrics, Metrics
from refab_common.core import Core, Input, Snapshot, StepRaised, Tick, handlers_of, handles
from refab_common.errors import DatabaseAway, LeadershipLost, RefabError, StoreLost, Unreachable
from refab_common.runtime.clock import Clock
from refab_common.runtime.database_health import database_vitals
from refab_common.runtime.health import keep_health_file_fresh, running_version, vitals_of
from refab_common.runtime.leadership import confirm_lease, keep_lease, wait_for_lease
from refab_common.runtime.metrics import MetricCounters
from refab_common.runtime.recording import Recorder
from refab_common.runtime.steps import CommitBuilder
from refab_common.runtime.store_check import StoreCheck
from refab_common.runtime.waiters import EVERY_COMMIT, Waiters
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import open_database
from refab_common.storage.marks import MARKED_SERVICES
from refab_common.storage.store import Commit, Position, Store, Term

AnyCore = TypeVar("AnyCore", bound=Core)
Method = TypeVar("Method", bound=Callable[..., Any])
SessionTask = Callable[[Session], Coroutine[Any, Any, None]]
"""Background work that needs the bus. It is started again for each new connection."""

# The kinds of record that the runtime stores beside those of the core.
APPLIED = "runtime-applied"
"""For each source of events, the number of the last one that the core has applied."""
SENT = "runtime-sent"
"""For each worker, the number of the last event that was addressed to it."""
SNAPSHOT = "runtime-snapshot"
"""When the core's whole state was last published."""

INBOX_LIMIT = 5000
"""The reader pauses while more inputs than this are waiting for the core."""
PRUNE_SECONDS = 30.0
FLUSH_TIMEOUT = 2.0
"""How long an export or a stop waits for the bus to store the step records."""

log = logging.getLogger(__name__)


def handles_unlocked(method: Method) -> Method:
    """Like `handles`, for a query that runs outside the commit lock. `Service` explains the rules."""
    method.is_unlocked = True  # type: ignore[attr-defined]
    return handles(method)


class Service(Generic[AnyCore]):
    """The runtime around one core for one term as leader. It owns the core, the database and the bus connections.

    A subclass adds effects (`perform`), `run_background_work` and queries. There are two kinds of query:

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
    """The stream whose events the core takes."""
    archive_tables: ClassVar[MetaData] = MetaData()
    """The service's archive tables, which the core fills through `Core.archive`."""
    migrations: ClassVar[Sequence[Path]] = ()
    """The folders with the Alembic revisions of those tables."""

    routine_events: ClassVar[Collection[type[Event]]] = ()
    """The events that the core handles for every job, but may get a few seconds late while the service `is_unused`."""

    tasks: asyncio.TaskGroup
    """Owns the term's background work, so that a task that fails ends the term."""
    client: Client
    """The connection for sending requests to other services. It exists once `ready` is set."""

    def __init__(self, core: AnyCore, settings: RuntimeSettings, name: str | None = None) -> None:
        self.core = core
        self.settings = settings
        self.name = name or core.name
        self.folder = settings.folder_of(self.name)
        self.database = open_database(settings.database_url, self.name, self.folder)
        self.committed = asyncio.Lock()
        """The commit lock. Whoever holds it sees only committed state."""
        self.waiters = Waiters(self.committed)
        self.ready = asyncio.Event()
        self._store = Store(self.database, self.name, self.archive_tables.tables)
        self._store_check = StoreCheck(self.name, self.database, settings) if self.name in MARKED_SERVICES else None
        self._handled_event_types = {kind.type for kind in core.handlers if issubclass(kind, Event)}
        self._inbox: list[Input] = []
        self._waiting_commands: list[tuple[Input, asyncio.Future[Model | RefabError]]] = []
        self._input_arrived = asyncio.Event()
        self._inbox_emptied = asyncio.Event()
        self._uncommitted = False
        self._is_burst = False
        self._last_command_at = 0.0
        self._counters = MetricCounters()
        self.clock = Clock()
        running_version()  # Cached now, before an upgrade can replace the installed files.

    def perform(self, effects: list[object]) -> None:
        """Starts the effects that the core asked for in a commit. Their results go back through `notify`."""

    async def prepare(self) -> None:
        """Runs before the first event is read."""

    async def run_background_work(self) -> None:
        """Does the subclass's background work, for the whole term."""

    async def leave(self) -> None:
        """Runs when the process is told to stop, while the service still works."""

    def session_tasks(self) -> list[SessionTask]:
        """Returns the background work that starts afresh with each connection to the bus."""
        return []

    def is_unused(self) -> bool:
        """Says whether the cluster lacks what this service manages, so that its `routine_events` can wait."""
        return False

    def make_reader(self, position: Position, applied: dict[str, int]) -> Reader:
        if self.routine_events:
            urgent = self._handled_event_types - {kind.type for kind in self.routine_events}
            return PausingReader(position, applied, self.deliver, urgent, self.is_unused)
        return StreamReader(self.stream, position, applied, self.deliver)

    def notify(self, *notices: Notice) -> None:
        """Queues inputs for the core that come from this process, such as the results of effects."""
        self._inbox += map(Input, notices)
        self._input_arrived.set()

    @asynccontextmanager
    async def committed_state(self) -> AsyncIterator[None]:
        """Holds the commit lock, so that the core shows only what has been committed."""
        async with self.committed:
            try:
                yield
            finally:
                if self._uncommitted:  # A commit failed. Even a refusal, such as "no such job", could now be wrong.
                    raise Unreachable(f"the {self.name} is reloading its state")

    async def until(
        self,
        condition: Callable[[], object],
        seconds: float,
        keys: Collection[Hashable] = EVERY_COMMIT,
        until_change: bool = False,
    ) -> Commit | None:
        """Waits for at most `seconds` until the condition is true, and returns the commit that made it so, if one did.

        The condition is checked again only when one of the keys has changed (see `Waiters`). With `until_change`, any
        such change ends the wait. The caller must hold `committed`, which is released meanwhile.
        """
        if not seconds or condition():
            return None
        self._last_command_at = 0  # A caller that waits for an outcome ends any burst of commands.
        self._publisher.flush()
        return await self.waiters.wait(keys, lambda: until_change or condition(), seconds)

    @handles
    async def list_set_aside(self, query: ListSetAside) -> BadEvents:
        events = list(self.core.set_aside.values())[:200]
        return BadEvents(events=tuple(bad.model_copy(update={"data": bad.data[:2000]}) for bad in events))

    @handles_unlocked
    async def publish_step_records(self, request: PublishStepRecords) -> Done:
        if self.ready.is_set() and self.client.is_connected:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_TIMEOUT):
                    await self._step_publisher.flush()
        return Done()

    @handles
    async def get_metrics(self, query: GetMetrics) -> Metrics:
        return self._counters.metrics(self.folder, len(self._inbox), len(self.core.set_aside))

    @handles
    async def get_vitals(self, query: GetVitals) -> Vitals:
        return vitals_of(self.folder, set_aside=len(self.core.set_aside), **await database_vitals(self.database))

    async def run(self) -> None:
        """Waits for the lease, and then leads until an exception or a cancellation ends the term.

        After a failed commit the core may be ahead of the database, so a Service is never run twice.
        """
        try:
            await self.database.migrate(self.migrations, self.archive_tables, self.core.kinds)
            if self._store_check:
                await self._store_check.verify_with_bus()
            term = await wait_for_lease(self._store, self.settings, self.migrations)
            try:
                await self._lead(term)
            finally:
                with suppress(DatabaseAway, LeadershipLost, StoreLost, TimeoutError):
                    await asyncio.wait_for(self._store.give_up_lease(), 1)
                    if self._store_check:
                        await asyncio.wait_for(self._store_check.update_files(), 1)
        finally:
            await self.database.close()

    async def _lead(self, term: Term) -> None:
        async with StrictTaskGroup() as tasks:
            self.tasks = tasks
            tasks.create_task(keep_lease(self._store))
            snapshot = await self._store.load()
            self.source = term.source
            self.clock = Clock(term.last_at)
            self._numbering = Numbering(term.source, term.last_number)
            self._numbering.last_to = {target: int(last) for target, last in snapshot.get(SENT, {}).items()}
            applied = {source: int(last) for source, last in snapshot.get(APPLIED, {}).items()}
            self._reader = self.make_reader(term.position, applied)
            self._stored_position = term.position
            self._publisher = Publisher(self._store, self._numbering)
            self._recorder = Recorder(self.core, self._numbering, term.last_step, term.causes)
            self._step_publisher = StepPublisher(self._store, self._recorder.steps.source, self._publisher)
            self._snapshot_at = float(snapshot.get(SNAPSHOT, {}).get("at", 0))
            await self._take_inputs(first=partial(self._restore_stored_state, snapshot, term.away))
            del snapshot  # It can be large, and this function lasts for the whole term.
            log.info("%s leads", term.source)

            tasks.create_task(self._step_for_ever())
            await self.prepare()
            tasks.create_task(self._prune_periodically())
            tasks.create_task(self._take_snapshots())
            tasks.create_task(self.run_background_work())
            read = partial(self._reader.run, wait_for_room=self._wait_for_room)
            session_tasks: list[SessionTask] = [
                read,
                self._publisher.run,
                self._step_publisher.run,
                *self.session_tasks(),
            ]
            if self._store_check:
                session_tasks.append(self._store_check.watch)
            tasks.create_task(keep_sessions(self.settings, self.name, *session_tasks))
            async with answering(self.settings, self.name, self._answers(), as_leader=True) as self.client:
                self.ready.set()
                await keep_health_file_fresh(self.settings, lambda: self.client.is_connected)

    async def _prune_periodically(self) -> None:
        while True:
            await asyncio.sleep(PRUNE_SECONDS)
            before = self.clock.now() - self.settings.outbox_retention
            await self._store.prune_outbox(self._publisher.confirmed, before)
            await self._store.prune_step_outbox(self._step_publisher.confirmed, before)
            if self._reader.position != self._stored_position:
                # Skipped messages cause no commit, and a restart should not read them all again.
                await self._take_inputs(store_position=True)

    def _restore_stored_state(self, stored: Snapshot, away: float, builder: CommitBuilder) -> None:
        state = {kind: records for kind, records in stored.items() if kind in self.core.kinds}
        if is_due := self._seconds_until_snapshot() <= 0:
            self._note_snapshot(builder.commit)
        builder.restore(state, publish=is_due, away=away)

    def _seconds_until_snapshot(self) -> float:
        interval = min(self.settings.snapshot_interval, self.settings.event_retention / 4 or math.inf)
        return interval - abs(self.clock.now() - self._snapshot_at)

    def _note_snapshot(self, commit: Commit) -> None:
        self._snapshot_at = commit.at
        commit.records[SNAPSHOT, "at"] = str(commit.at)

    async def _take_snapshots(self) -> None:
        while True:
            await asyncio.sleep(max(0.1, min(self._seconds_until_snapshot(), 600)))
            if self._seconds_until_snapshot() <= 0:
                await self._take_inputs(first=self._snapshot)

    def _snapshot(self, builder: CommitBuilder) -> None:
        """Publishes the whole state, and rebuilds the core from it so that it matches a replay that starts here."""
        if self.core.is_restorable():
            self._note_snapshot(builder.commit)
            builder.restore(self.core.snapshot(), publish=True)
            builder.effects.clear()  # The process did not restart, so the effects that `Restored` repeats still run.

    def deliver(self, subject: str, span: Span, data: bytes) -> None:
        """Queues the events of one message from the reader, if the core handles their type."""
        if (kind := type_in(subject)) not in self._handled_event_types:
            return
        try:
            for number, envelope in enumerate(unpack(kind, data), span.first):
                if speaks_for_itself(span.source, envelope.data):
                    self._inbox.append(Input(envelope.data, f"{span.source}/{number}"))
                else:
                    log.warning("skipped a %s from %s, which is about another node", kind, span.source)
            self._input_arrived.set()
        except ValidationError as error:
            text = data[:10_000].decode(errors="replace").replace("\0", "")
            problem = f"malformed: {error.errors()[0]['msg']}"
            self.notify(StepRaised(event=BadEvent(id=span.id, type=kind, data=text, error=problem, at=time.time())))

    async def _wait_for_room(self) -> None:
        while len(self._inbox) > INBOX_LIMIT:
            self._inbox_emptied.clear()
            await self._inbox_emptied.wait()

    async def _step_for_ever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            timer = None
            if (deadline := self.core.next_deadline()) is not None:
                wait = deadline - self.clock.now()
                # A timeout must not fire while the event that would prevent it is still unread.
                if wait <= 0 and self._reader.caught_up:
                    self.notify(Tick())
                else:
                    timer = loop.call_later(wait if wait > 0 else 0.1, self._input_arrived.set)
            await self._input_arrived.wait()
            self._input_arrived.clear()
            if timer:
                timer.cancel()
            if self._inbox:
                await self._take_inputs()
                await asyncio.sleep(0)

    async def _take_inputs(
        self, store_position: bool = False, first: Callable[[CommitBuilder], None] | None = None
    ) -> None:
        """Gives all waiting inputs to the core, commits the result, and then publishes, performs and replies.

        `first` adds to the commit before the inputs do. `store_position` commits even if nothing else has changed.
        """
        async with self.committed:
            inputs, self._inbox = self._inbox, []
            commands, self._waiting_commands = self._waiting_commands, []
            self._inbox_emptied.set()
            commit = Commit(at=round(self.clock.now(), 6), position=self._reader.position)
            progress = self._reader.take_progress()
            builder = CommitBuilder(self._recorder, commit, self._store.load)
            self._uncommitted = True
            if first:
                first(builder)
            await builder.take(inputs)
            if commit.packets or store_position:
                await self._commit(commit, progress)
            else:
                self._reader.keep_progress(progress)
            self._uncommitted = False
            self.waiters.note_commit(commit)
        if commit.packets:
            self._publisher.offer(commit.event_packets, is_burst=self._in_a_burst(bool(commands)))
            self.perform(builder.effects)
        for command, reply in commands:
            if not reply.done():
                reply.set_result(builder.replies[command.id])

    def _in_a_burst(self, took_commands: bool) -> bool:
        """Says whether commands are coming back to back, from a caller that is not waiting for their outcome."""
        now = time.monotonic()
        if took_commands:
            self._is_burst = now < self._last_command_at + BURST_GAP_SECONDS
            self._last_command_at = now
        return self._is_burst and now < self._last_command_at + BURST_GAP_SECONDS

    async def _commit(self, commit: Commit, progress: dict[str, int]) -> None:
        commit.last_number = self._numbering.last
        if self.stream == CONTROL_STREAM:
            commit.causes = self._recorder.causes.copy()
        # The inputs of steps without events count as causes of the next event, which a replay needs to come after them.
        if commit.event_packets or self.stream != CONTROL_STREAM:
            self._recorder.causes.clear()
        commit.records |= {(APPLIED, source): str(last) for source, last in progress.items()}
        commit.records |= {(SENT, target): str(last) for target, last in self._numbering.take_targets().items()}
        await self._store.commit(commit)
        self._stored_position = commit.position
        self._step_publisher.note_commit(self._recorder.steps.last, commit.last_number)
        self._counters.note_commit(commit.packets, self.clock.now() - commit.at)

    def _answers(self) -> dict[Any, Answer]:
        commands = {kind: self._answer_command for kind in self.core.handlers if issubclass(kind, Command)}
        return commands | {kind: self._answerer_for_query(method) for kind, method in handlers_of(self).items()}

    async def _answer_command(self, command: Command[Any]) -> Model:
        await confirm_lease(self._store)  # A refusal commits nothing, so no commit would check the lease for it.
        queued = Input(command)
        reply = asyncio.Future[Model | RefabError]()
        self._inbox.append(queued)
        self._waiting_commands.append((queued, reply))
        self._input_arrived.set()
        if isinstance(result := await reply, RefabError):
            raise result
        return result

    def _answerer_for_query(self, method: Answer) -> Answer:
        async def answer(query: Any) -> Model:
            await confirm_lease(self._store)
            if hasattr(method, "is_unlocked"):
                return await method(query)
            async with self.committed_state():
                return await method(query)

        return answer
