"""The part of `srun` that follows a step from the launch of its tasks to its exit status."""

import os
import selectors
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from refab_jobfiles.sbatch.values import parse_count, parse_time_limit
from refab_slurm.steps.allocation import Allocation
from refab_slurm.steps.channel import Channel, Message
from refab_slurm.steps.launch import StepPlan
from refab_slurm.steps.output import HOLD_SECONDS, StepOutput
from refab_slurm.steps.pmi import PmiServer
from refab_slurm.steps.recorder import START_DELAY_SECONDS, StepRecorder
from refab_slurm.steps.signal_pipe import open_signal_pipe
from refab_slurm.steps.srun_options import SrunOptions

INPUT_PIECE_BYTES = 1 << 15
KILL_WAIT_SECONDS = 30
"""The time between a signal that ends the step and SIGKILL."""
ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
OTHER_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG)
NEEDS_PMIX = (
    "this program looks for a PMIx server, as Open MPI does, and srun has none; start it with mpirun instead. "
    "If each task is meant to be an MPI program of its own, add --mpi=none"
)


def report(message: str) -> None:
    with suppress(OSError):
        print(f"srun: {message}", file=sys.stderr, flush=True)


class StepSupervisor:
    """The event loop of `srun`. It has a channel to each of the step's nodes, and a method `_on_TYPE` for each message.

    If it ends in any way, the channels close, and the nodes kill the tasks.
    """

    def __init__(self, options: SrunOptions, plan: StepPlan, allocation: Allocation, recorder: StepRecorder) -> None:
        self._recorder = recorder
        self._plan = plan
        self._allocation = allocation
        self._kills_on_bad_exit = options.given.get("kill-on-bad-exit", "0") != "0"
        self._wait_seconds = options.get("wait", parse_count)
        self._time_limit = options.get("time", parse_time_limit)
        self._has_terminal = "pty" in options
        self._output = StepOutput(options, plan)
        self._pmi = PmiServer(f"refab-{plan.id}", plan.ranks_by_node, self._reply_to_pmi)
        self._selector = selectors.PollSelector()  # Unlike epoll, it accepts a plain file as standard input.
        self._channels: dict[int, Channel] = {}
        self._codes: set[int] = set()
        """The exit codes of the tasks that have ended. A task that a signal ended has the signal's negative number."""
        self._reading_nodes = {node for rank, node in plan.node_of_rank.items() if not plan.input_file(rank)}
        self._awaited_receipts: set[int] = set()
        """The nodes that have yet to confirm that their tasks have taken the last piece of input."""
        self._is_input_open = True
        self._timers: dict[str, tuple[float, Callable[[], None]]] = {}
        self._has_failed = False
        """Whether `srun` has cut the step short, which must then not succeed whatever its tasks' codes are."""
        self._has_killed = False
        self._was_interrupted = False
        self._cpu_seconds = 0.0
        self._peak_memory_bytes = 0

    def run(self) -> int:
        size = _terminal_size() if self._has_terminal else None
        launches = [self._plan.launch_message(node, size) for node in range(len(self._plan.shares))]
        forwarded = (*ENDING_SIGNALS, *OTHER_FORWARDED_SIGNALS, signal.SIGINT, signal.SIGWINCH)
        signals = open_signal_pipe(forwarded)
        self._selector.register(signals, selectors.EVENT_READ, partial(self._read_signals, signals))
        # A job in the background of a shell must not be stopped for reading from the terminal.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        for node, share in enumerate(self._plan.shares):
            self._channels[node] = self._allocation.launch(share.position, launches[node])
            self._selector.register(self._channels[node], selectors.EVENT_READ, partial(self._receive, node))
        self._watch_input()
        self._start_timer("record", START_DELAY_SECONDS, self._recorder.report_start)
        if self._time_limit:
            problem = f"*** STEP {self._plan.id} CANCELLED DUE TO TIME LIMIT ***"
            self._start_timer("limit", self._time_limit, partial(self._terminate, problem))
        with _raw_terminal(self._has_terminal and os.isatty(0)):
            while self._channels:
                self._wait()
        self._output.release()
        self._allocation.close()
        self._record_end()
        return self._exit_status()

    def _record_end(self) -> None:
        status = self._exit_status()
        was_signalled = min(self._codes, default=0) < 0
        state = "cancelled" if was_signalled else "failed" if status else "succeeded"
        usage = {"cpu_seconds": self._cpu_seconds, "peak_memory_bytes": self._peak_memory_bytes}
        if not self._recorder.report_end(state=state, exit_code=status % 256, **usage):
            report(f"warning: the gateway has not recorded step {self._plan.id}, so sacct may not list it")

    def _exit_status(self) -> int:
        """As in Slurm, it is 128 plus the highest signal that has ended a task, or else the highest exit code."""
        highest, lowest = max(self._codes, default=0), min(self._codes, default=0)
        return self._pmi.abort_status or (128 - lowest if lowest < 0 else highest or int(self._has_failed))

    def _wait(self) -> None:
        deadline = min((at for at, _ in self._timers.values()), default=None)
        for key, _ in self._selector.select(deadline and deadline - time.monotonic()):
            key.data()
        for name in [name for name, (at, _) in self._timers.items() if at <= time.monotonic()]:
            self._timers.pop(name)[1]()

    def _start_timer(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        """It does nothing if a timer of this name is running."""
        self._timers.setdefault(name, (time.monotonic() + seconds, action))

    def _receive(self, node: int) -> None:
        message = self._channels[node].receive()
        getattr(self, f"_on_{message['type']}")(node, message)

    def _name_of(self, node: int) -> str:
        return self._allocation.nodes[self._plan.shares[node].position].name

    # Streams

    def _watch_input(self) -> None:
        is_wanted = self._is_input_open and self._reading_nodes & self._channels.keys()
        if is_wanted and not self._awaited_receipts and 0 not in self._selector.get_map():
            self._selector.register(0, selectors.EVENT_READ, self._read_input)

    def _read_input(self) -> None:
        try:
            data = os.read(0, INPUT_PIECE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._selector.unregister(0)
        self._is_input_open = bool(data)
        self._awaited_receipts = self._reading_nodes & self._channels.keys()
        for node in self._awaited_receipts:
            # A terminal has no end of input apart from the key Ctrl-D.
            self._channels[node].send("input", data or (b"\x04" if self._has_terminal else b""))

    def _on_receipt(self, node: int, message: Message) -> None:
        self._awaited_receipts.discard(node)
        self._watch_input()

    def _on_output(self, node: int, message: Message) -> None:
        if message["stream"] == "pmi":
            self._pmi.receive(message["rank"], message["data"])
            self._check_mpi()
            return
        self._output.write(message["rank"], message["stream"], message["data"])
        if self._output.has_lines_to_release:
            self._start_timer("lines", HOLD_SECONDS, self._output.release)
        else:
            self._timers.pop("lines", None)

    # MPI

    def _reply_to_pmi(self, rank: int, line: bytes) -> None:
        if channel := self._channels.get(self._plan.node_of_rank[rank]):
            channel.send("pmi", line, rank=rank)

    def _check_mpi(self) -> None:
        if self._pmi.abort_status:
            self._kill("a task has called MPI_Abort")
        elif (rank := self._pmi.missing_rank()) is not None:
            self._kill(f"task {rank} has ended without MPI_Finalize, so the others cannot finish")

    def _on_needs_pmix(self, node: int, message: Message) -> None:
        self._kill(NEEDS_PMIX)

    # The end of tasks

    def _on_exit(self, node: int, message: Message) -> None:
        rank, code = message["rank"], message["code"]
        if self._has_killed and code == -signal.SIGKILL:
            return  # The cause has been reported, and its status is more telling.
        self._codes.add(code)
        if code:
            how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
            report(f"error: {self._name_of(node)}: task {rank}: {how}")
        self._pmi.note_exit(rank)
        if code and self._kills_on_bad_exit:
            self._terminate(f"Terminating StepId={self._plan.id}")
        self._check_mpi()
        if self._wait_seconds:
            problem = f"First task exited {self._wait_seconds}s ago"
            self._start_timer("wait", self._wait_seconds, partial(self._terminate, problem))

    def _on_done(self, node: int, message: Message) -> None:
        # A node that is lost, or whose worker is of an earlier release, sends no figures.
        self._cpu_seconds += message.get("cpu_seconds", 0)
        self._peak_memory_bytes = max(self._peak_memory_bytes, message.get("peak_bytes", 0))
        self._selector.unregister(self._channels[node])
        self._channels.pop(node).close()
        self._on_receipt(node, message)

    def _on_closed(self, node: int, message: Message) -> None:
        self._on_done(node, message)
        self._kill(f"the connection to the tasks on {self._name_of(node)} is lost")
        self._allocation.report_lost_node()

    def _terminate(self, problem: str) -> None:
        if not self._has_failed:
            self._has_failed = True
            report(f"error: {problem}")
            self._signal_tasks(signal.SIGTERM, KILL_WAIT_SECONDS)

    def _kill(self, problem: str) -> None:
        if not self._has_killed:
            self._has_failed = True
            self._has_killed = True
            report(f"error: {problem}")
            self._signal_tasks(signal.SIGKILL)

    def _signal_tasks(self, number: int, kill_after: float | None = None, is_forwarded: bool = False) -> None:
        for channel in self._channels.values():
            channel.send("signal", number=number, kill_after=kill_after, is_forwarded=is_forwarded)

    def _read_signals(self, descriptor: int) -> None:
        for number in os.read(descriptor, 4096):
            if number == signal.SIGWINCH:
                if self._has_terminal and 0 in self._channels:
                    self._channels[0].send("resize", size=_terminal_size())
            elif number == signal.SIGINT and self._was_interrupted:
                self._kill("interrupted again, so the tasks are killed")
            else:
                self._was_interrupted = self._was_interrupted or number == signal.SIGINT
                self._signal_tasks(number, KILL_WAIT_SECONDS if number in ENDING_SIGNALS else None, is_forwarded=True)


def _terminal_size() -> tuple[int, int]:
    return termios.tcgetwinsize(0) if os.isatty(0) else (24, 80)


@contextmanager
def _raw_terminal(is_wanted: bool) -> Iterator[None]:
    """Passes every key on unchanged, since the task's own terminal echoes them and turns Ctrl-C into a signal."""
    if not is_wanted:
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
