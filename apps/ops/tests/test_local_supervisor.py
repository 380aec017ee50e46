"""The supervisor, with small real processes in place of the services."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import pytest
from compatibility import released

from refab_ops.local_cluster.cluster import down, processes
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import ClusterIdentity
from refab_ops.local_cluster.supervision import control
from refab_ops.local_cluster.supervision.control import ProcessStatus
from refab_ops.local_cluster.supervision.leftover_processes import MARK_VARIABLE
from refab_ops.local_cluster.supervision.pids import Pid
from refab_ops.local_cluster.supervision.process_records import (
    BUS,
    SERVICES,
    WORKERS,
    ProcessRecord,
    ProcessSpec,
    write_plan,
    write_records,
    write_supervisor,
)
from refab_ops.local_cluster.supervision.supervisor import pause_after
from support.waiting import wait_until


@pytest.fixture
def bystander() -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(["sleep", "600"], env=os.environ | {MARK_VARIABLE: "another-cluster"}) as process:
        yield process
        process.kill()


def shell(home: HomePaths, name: str, script: str, stage: int = SERVICES) -> ProcessSpec:
    return ProcessSpec(name, stage, ["sh", "-c", script], {"OUT": str(home.root / "out")})


def start(home: HomePaths, *parts: ProcessSpec) -> subprocess.Popen[bytes]:
    return control.start(home, ClusterIdentity.load(home).mark(home), lambda: list(parts))


def reached(home: HomePaths, name: str, state: str, restarts: int = 0) -> ProcessStatus:
    def look() -> ProcessStatus | None:
        matches = (each for each in processes(home.root) if (each.name, each.state) == (name, state))
        return next((each for each in matches if each.restarts >= restarts), None)

    return wait_until(look, f"{name} to be {state} after {restarts} restarts")


def written(home: HomePaths, count: int) -> list[str]:
    out = home.root / "out"
    return wait_until(lambda: out.exists() and len(lines := out.read_text().split()) >= count and lines, "output")


def test_a_killed_part_is_restarted_in_its_own_session(home: HomePaths) -> None:
    start(home, shell(home, "scheduler", "exec sleep 600"), shell(home, "monitor", "exec sleep 600"))
    first, other = reached(home, "scheduler", "running"), reached(home, "monitor", "running")

    os.kill(first.pid, signal.SIGKILL)

    second = reached(home, "scheduler", "running", restarts=1)
    assert (second.restarts, second.last_error) == (1, "was ended by signal 9")
    assert os.getsid(second.pid) == second.pid != first.pid
    assert reached(home, "monitor", "running") == other


def test_a_crash_loop_backs_off_and_shows_the_end_of_the_last_run(home: HomePaths) -> None:
    start(home, shell(home, "worker:n1", "echo no such device >&2; exit 3"))

    worker = reached(home, "worker:n1", "backing-off", restarts=3)

    assert (worker.pid, worker.last_error) == (None, "exited with status 3\nno such device")
    assert worker.log == home.root / "logs/worker.n1.log"


def test_pauses_double_up_to_a_limit() -> None:
    assert [pause_after(deaths) for deaths in (0, 3, 4, 5, 6, 10, 100_000)] == [0, 0, 0.5, 1, 2, 30, 30]


def test_a_missing_program_backs_off_too(home: HomePaths) -> None:
    start(home, ProcessSpec("nats", BUS, [str(home.root / "gone")], {}))
    assert "could not be started: [Errno 2]" in reached(home, "nats", "backing-off").last_error


@pytest.mark.parametrize("supervisor_killed", [False, True])
def test_down_stops_workers_then_services_then_the_bus(home: HomePaths, supervisor_killed: bool) -> None:
    script = 'trap \'echo {} >>"$OUT"; exit\' TERM; sleep 600 & echo up >>"$OUT"; wait'
    stages = {"nats": BUS, "worker:n1": WORKERS, "gateway": SERVICES}
    supervisor = start(home, *(shell(home, name, script.format(name), stage) for name, stage in stages.items()))
    written(home, 3)
    reached(home, "gateway", "running")
    family = [Pid.of(each.pid) for each in psutil.Process(supervisor.pid).children(recursive=True)]
    if supervisor_killed:
        supervisor.kill()
        assert reached(home, "supervisor", "dead").pid is None
        assert [each.state for each in processes(home.root)] == ["dead", "orphaned", "orphaned", "orphaned"]

    assert down(home.root) is True

    assert written(home, 6)[3:] == ["worker:n1", "gateway", "nats"]
    assert [pid.is_alive() for pid in family] == [False] * 6
    assert processes(home.root) == []
    assert down(home.root) is False


def test_down_ends_stubborn_leftovers_and_their_unmarked_children(
    home: HomePaths, bystander: subprocess.Popen[bytes]
) -> None:
    leftover = "trap '' TERM; env -i sleep 600 & echo $$ $! >>\"$OUT\"; wait"
    start(
        home,
        ProcessSpec(
            "worker:n1",
            WORKERS,
            ["sh", "-c", 'setsid -f sh -c "$0"; exec sleep 600', leftover],
            {"OUT": str(home.root / "out")},
        ),
    )
    leftovers = [Pid.of(int(number)) for number in written(home, 2)]
    assert [pid.is_alive() for pid in leftovers] == [True, True]

    down(home.root)

    assert [pid.is_alive() for pid in leftovers] == [False, False]
    assert bystander.poll() is None


RELEASED_START = """
import pathlib, sys
from refab_cli.local import control, home, identity, parts
paths = home.Home(pathlib.Path(sys.argv[1]))
script = 'setsid sleep 600 & echo $! >>"$OUT"; exec sleep 600'
part = parts.Part("accelerator", parts.SERVICES, ["sh", "-c", script], {"OUT": str(paths.root / "out")})
control.start(paths, identity.Identity.load(paths).mark(paths), [part])
"""


@pytest.mark.skipif(not released.is_in_history(), reason="the first release is not in this clone's history")
def test_a_supervisor_of_the_first_release_is_seen_and_stopped(home: HomePaths, tmp_path: Path) -> None:
    variables = os.environ | released.unpack(tmp_path / "source")
    subprocess.run([sys.executable, "-c", RELEASED_START, home.root], env=variables, check=True)
    supervisor, service = reached(home, "supervisor", "running"), reached(home, "workflow", "running")
    assert "refab_cli.local.supervisor" in psutil.Process(supervisor.pid).cmdline()
    family = [Pid.of(number) for number in (supervisor.pid, service.pid, int(written(home, 1)[0]))]
    assert [pid.is_alive() for pid in family] == [True] * 3

    assert down(home.root) is True

    assert [pid.is_alive() for pid in family] == [False] * 3


def test_down_spares_itself_when_it_carries_the_mark(home: HomePaths) -> None:
    code = (
        "import pathlib, sys; from refab_ops.local_cluster.cluster import down; print(down(pathlib.Path(sys.argv[1])))"
    )
    marked = os.environ | {MARK_VARIABLE: ClusterIdentity.load(home).mark(home)}
    assert subprocess.check_output([sys.executable, "-c", code, home.root], env=marked) == b"False\n"


def test_a_reused_pid_is_neither_shown_nor_signalled(home: HomePaths, bystander: subprocess.Popen[bytes]) -> None:
    earlier = Pid(bystander.pid, Pid.of(os.getppid()).birth)
    write_supervisor(home, earlier)
    write_records(home, [ProcessRecord("nats", BUS, earlier)])

    assert [(each.state, each.pid) for each in processes(home.root)] == [("dead", None), ("dead", None)]
    assert down(home.root) is False
    assert bystander.poll() is None


def test_a_supervisor_that_gets_no_plan_exits_without_running_the_previous_one(home: HomePaths) -> None:
    write_plan(home, [shell(home, "previous", "sleep 600")])

    def fail() -> list[ProcessSpec]:
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        control.start(home, ClusterIdentity.load(home).mark(home), fail)

    wait_until(lambda: not control.is_supervised(home), "the supervisor's exit")
    assert [process.name for process in processes(home.root)] == ["supervisor"]
    assert home.log("supervisor").read_text() == ""


def test_a_home_that_never_ran_is_left_untouched(tmp_path: Path) -> None:
    assert (processes(tmp_path), down(tmp_path), list(tmp_path.iterdir())) == ([], False, [])


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("supervision.supervisor", "pydantic psutil"), ("cluster", "nats yaml refab"), ("startup", "nats yaml")],
)
def test_imports_stay_light(module: str, unwanted: str) -> None:
    code = f"import sys, refab_ops.local_cluster.{module}; print(*sys.modules)"
    assert (
        set(subprocess.check_output([sys.executable, "-c", code], text=True).split()) & set(unwanted.split()) == set()
    )
