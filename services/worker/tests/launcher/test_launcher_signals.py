"""How a real launcher sends signals, and warns a job of its time limit and of an eviction."""

import time

import pytest

from support.launcher import LauncherHarness
from support.waiting import wait_until

# Each shell notes the signals that it gets. They wait on a FIFO, so that there is no third process to signal.
SHELLS = """
note() { for name in USR1 USR2; do trap "echo $1 $name >> got" $name; done; touch $1.ready; }
mkfifo never; exec 3<> never
(note child; while :; do read line <&3; done) &
note main; trap 'echo main TERM >> got; exit' TERM
while :; do read line <&3; done
"""


@pytest.fixture
def launcher(tmp_path):
    driven = LauncherHarness(tmp_path)
    driven.serve()
    (tmp_path / "got").touch()
    yield driven
    driven.close()


def start(launcher, **program):
    launcher.run(SHELLS, 1, **program)
    wait_until(lambda: len(list(launcher.folder.glob("*.ready"))) == 2, "the traps")


def got(launcher, count):
    path = launcher.folder / "got"
    return wait_until(lambda: len(lines := path.read_text().splitlines()) >= count and lines, f"{count} signals")


@pytest.mark.parametrize(("target", "who"), [("main", ["main"]), ("children", ["child"]), ("all", ["child", "main"])])
def test_a_signal_reaches_only_the_chosen_processes_of_the_named_attempt(launcher, target, who):
    start(launcher)
    launcher.order("signal", 2, "SIGUSR1", "all")
    launcher.order("signal", 1, "SIGUSR1", target)
    got(launcher, len(who))
    launcher.order("signal", 1, "SIGUSR2", "all")
    expected = [f"{one} USR1" for one in who] + ["child USR2", "main USR2"]
    assert sorted(got(launcher, len(expected))) == sorted(expected)


@pytest.mark.parametrize("seconds", [0.5, 60])
def test_a_job_is_warned_once_before_its_limit_even_if_that_is_shorter_than_the_warning(launcher, seconds):
    start(launcher, time_limit=1.5, warning_signal=["SIGUSR1", seconds, "main"])
    launcher.until(lambda: launcher.exited)
    assert (got(launcher, 2), launcher.exited) == (["main USR1", "main TERM"], [(1, "time-limit")])


def test_an_eviction_warns_once_and_waits_until_it_is_hastened(launcher):
    start(launcher, warning_signal=["SIGUSR1", 600, "main"])
    launcher.order("recall", [1], True, None, 600)
    got(launcher, 1)
    launcher.order("recall", [1], True, None, 600)  # A restarted worker repeats it.
    launcher.order("signal", 1, "SIGUSR2", "main")
    assert got(launcher, 2) == ["main USR1", "main USR2"]
    launcher.order("recall", [1], True, None)
    launcher.until(lambda: launcher.exited)
    assert (got(launcher, 3)[2:], launcher.exited) == (["main TERM"], [(1, "stopped")])


def test_an_eviction_goes_on_when_the_warning_has_run_out(launcher):
    start(launcher, warning_signal=["SIGUSR1", 600, "main"])
    launcher.order("recall", [1], True, None, 0.3)
    launcher.until(lambda: launcher.exited)
    assert sorted(got(launcher, 2)) == ["main TERM", "main USR1"]


def test_a_job_that_exits_on_the_warning_of_an_eviction_has_not_succeeded_and_leaves_no_process(launcher):
    launcher.run("sleep 600 & trap 'exit 0' USR1; touch ready; wait", 1, warning_signal=["SIGUSR1", 600, "main"])
    wait_until((launcher.folder / "ready").exists, "the trap")
    launcher.order("recall", [1], True, None, 600)
    launcher.until(lambda: launcher.exited)
    assert (launcher.exits[1].outcome, launcher.exits[1].exit_code) == ("stopped", 0)


def test_the_warning_follows_a_changed_time_limit(launcher):
    start(launcher, time_limit=1000, warning_signal=["SIGUSR1", 500, "main"])
    launcher.order("time_limit", 1, 500.1)
    assert got(launcher, 1) == ["main USR1"]
    launcher.order("time_limit", 1, 1000)
    launcher.order("signal", 1, "SIGUSR2", "main")
    assert got(launcher, 2) == ["main USR1", "main USR2"]


def test_a_job_that_was_warned_is_warned_again_before_its_extended_limit(launcher):
    began = time.monotonic()
    start(launcher, time_limit=1000, warning_signal=["SIGUSR1", 500, "main"])
    launcher.order("time_limit", 1, 500.01)
    got(launcher, 1)
    launcher.order("time_limit", 1, 500.3 + time.monotonic() - began)
    assert got(launcher, 2) == ["main USR1", "main USR1"]


def test_a_time_limit_that_arrives_before_its_job_is_applied(launcher):
    launcher.order("time_limit", 1, 0.05)
    launcher.run("sleep 600", 1, time_limit=600)
    launcher.until(lambda: launcher.exited)
    assert launcher.exited == [(1, "time-limit")]
