"""A node's launchers in simulated time. It fails loudly on what would break a real job."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from refab_common.contracts.base import Notice
from refab_common.contracts.cluster import DeviceConfig
from refab_common.contracts.events import Batch
from refab_common.contracts.jobs import Outcome, Program, Run
from refab_common.contracts.resources import Allocation, Image, Node
from refab_common.tree import millis
from refab_simulator.cards import Clock, SimulatedCards
from refab_simulator.violation import Violation
from refab_worker.domain import effects


@dataclass(frozen=True)
class Behaviour:
    """What a job does when it runs. The decision code never sees this."""

    runtime: float | None = None
    """None: until it is ended."""
    exit_code: int = 0
    loads: Image | None = None
    """What it loads on a region that it has to itself."""


@dataclass
class Execution:
    job: str
    attempt: int
    allocation: Allocation
    start: float
    end: float | None = None


class World(Clock, Protocol):
    executions: list[Execution]

    def behaviour(self, job: str) -> Behaviour: ...


@dataclass
class SimulatedLauncher:
    name: str
    allocation: Allocation
    queue: deque[tuple[Run, Program]] = field(default_factory=deque)
    known: set[int] = field(default_factory=set)
    running: tuple[Run, Execution] | None = None
    overdue_at: float = 0
    """When the jobs that are queued behind the running one are given back."""
    journal: list[effects.LauncherReported] = field(default_factory=list)
    ended: bool = False


class SimulatedMachine:
    def __init__(
        self,
        world: World,
        node: Node,
        devices: dict[str, DeviceConfig],
        patience: float,
        tell: Callable[[Notice], None],
    ) -> None:
        self._world, self._node, self._patience, self._tell = world, node, patience, tell
        self.launchers: dict[str, SimulatedLauncher] = {}
        self._given_up: set[str] = set()
        """Shifts that had no launcher to adopt. As on a real node, jobs that come before the core hears so get none."""
        self.cards = SimulatedCards(world, node, devices, tell)
        self.content = self.cards.content
        self.quit = False

    def probe(self) -> effects.NodeProbed:
        return effects.NodeProbed(node=self.cards.probe(), boot="boot")

    def perform(self, effect: object) -> None:
        match effect:
            case effects.Launch(name, allocation, batches) if name not in self._given_up:
                self._launch(self.launchers.setdefault(name, SimulatedLauncher(name, allocation)), batches)
            case effects.Adopt(name) | effects.StopRunner(name) if name not in self.launchers:
                self._given_up.add(name)
                self._tell(effects.LauncherReported(shift=name, ended=True))
            case effects.Adopt(name):
                for report in self.launchers[name].journal:
                    self._tell(report)
            case effects.Recall(name, tickets, stop) if name in self.launchers:
                self._recall(self.launchers[name], tickets, stop)
            case effects.StopRunner(name):
                self.stop_runner(self.launchers[name], "interrupted")
            case effects.ForgetRunner(name):
                self.launchers.pop(name, None)
                self._given_up.discard(name)
            case effects.LoadImage():
                self.cards.load(effect, self._busy())
            case effects.InspectRegion():
                self.cards.inspect(effect, self._busy())
            case effects.Quit():
                self.quit = True

    def _report(self, launcher: SimulatedLauncher, **facts: object) -> None:
        if not launcher.ended:
            launcher.journal.append(effects.LauncherReported.model_validate({"shift": launcher.name, **facts}))
            self._tell(launcher.journal[-1])

    def _launch(self, launcher: SimulatedLauncher, batches: tuple[Batch, ...]) -> None:
        runs = [(run, batch.program) for batch in batches for run in batch.runs if run.ticket not in launcher.known]
        if not launcher.ended:
            launcher.known |= {run.ticket for run, _ in runs}
            launcher.queue += runs
            self._advance(launcher)

    def _advance(self, launcher: SimulatedLauncher) -> None:
        if launcher.queue and not launcher.running:
            self._start(launcher, *launcher.queue.popleft())
        if launcher.queue and (running := launcher.running):

            def give_back() -> None:
                if launcher.running is running:
                    self._recall(launcher, [run.ticket for run, _ in launcher.queue], stop=False)

            if (left := launcher.overdue_at - self._world.now) > 0:
                self._world.later(left, give_back)
            else:
                give_back()

    def _start(self, launcher: SimulatedLauncher, run: Run, program: Program) -> None:
        world = self._world
        behaviour = world.behaviour(run.job)
        self._check_start(run, launcher.allocation, behaviour)
        running = launcher.running = (run, Execution(run.job, run.attempt, launcher.allocation, world.now))
        launcher.overdue_at = world.now + self._patience
        world.executions.append(running[1])
        self._report(launcher, started=[(run.ticket, world.now)])

        def while_running(seconds: float, action: Callable[[], None]) -> None:
            world.later(seconds, lambda: action() if launcher.running is running else None)

        runtime = float("inf") if behaviour.runtime is None else behaviour.runtime
        if program.time_limit is not None and program.time_limit < runtime:
            while_running(program.time_limit, lambda: self.exit(launcher, "time-limit", 143))
        elif behaviour.runtime is not None:
            while_running(runtime, lambda: self.exit(launcher, "exited", behaviour.exit_code))

    def _check_start(self, run: Run, allocation: Allocation, behaviour: Behaviour) -> None:
        together = [allocation, *self._busy()]
        counted = [held for held in together if not held.local]
        if sum(millis(held.cpus) for held in counted) > millis(self._node.cpus):
            raise Violation(f"job {run.job} overfills the CPUs of {allocation.node}")
        if sum(held.memory_bytes for held in counted) > self._node.memory_bytes:
            raise Violation(f"job {run.job} overfills the memory of {allocation.node}")
        for gpu in {part.gpu for part in allocation.gpus}:
            if sum(millis(part.share) for held in together for part in held.gpus if part.gpu == gpu) > millis(1):
                raise Violation(f"job {run.job} overfills {gpu}")
        if allocation.instances or allocation.whole:
            self.cards.start(run.job, allocation, together[1:], behaviour.loads)

    def _busy(self) -> list[Allocation]:
        return [launcher.allocation for launcher in self.launchers.values() if launcher.running]

    def exit(
        self, launcher: SimulatedLauncher, outcome: Outcome, exit_code: int | None, peak: int | None = None
    ) -> None:
        if launcher.running:
            (run, execution), launcher.running = launcher.running, None
            execution.end = self._world.now
            if outcome != "exited":
                self.cards.cut_short(launcher.allocation)
            self._report(launcher, exited=[effects.Exit(run.ticket, execution.end, outcome, exit_code, None, peak)])
            self._advance(launcher)

    def _recall(self, launcher: SimulatedLauncher, tickets: list[int], stop: bool) -> None:
        queued = {run.ticket for run, _ in launcher.queue}
        if returned := [ticket for ticket in tickets if ticket in queued or ticket not in launcher.known]:
            launcher.known |= set(returned)
            launcher.queue = deque(entry for entry in launcher.queue if entry[0].ticket not in returned)
            self._report(launcher, returned=returned)
        if stop and launcher.running and launcher.running[0].ticket in tickets:
            self.exit(launcher, "stopped", 143)

    def stop_runner(self, launcher: SimulatedLauncher, outcome: Outcome) -> None:
        launcher.queue.clear()
        self.exit(launcher, outcome, None)
        self._report(launcher, ended=True)
        launcher.ended = True
