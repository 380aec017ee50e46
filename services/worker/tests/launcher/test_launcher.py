"""A real launcher process, driven by its orders and judged by its journal."""

import signal
import socket

import pytest

from refab_worker.execution.journal import Journal
from refab_worker.launcher import signs
from support.launcher import LauncherHarness
from support.waiting import wait_until

WAIT_FOR_GO = "while [ ! -e go ]; do sleep 0.01; done"


@pytest.fixture
def launcher(tmp_path, request):
    driven = LauncherHarness(tmp_path, **getattr(request, "param", {}))
    yield driven
    driven.close()


def test_a_job_is_either_started_or_returned(launcher):
    launcher.serve()
    launcher.run(WAIT_FOR_GO, 1, 2, 3)
    launcher.until(lambda: launcher.started)
    launcher.order("recall", [1, 2, 4], False)
    launcher.run("true", 4, 5)  # The recall overtook the first.
    launcher.until(lambda: launcher.returned)
    (launcher.folder / "go").touch()
    launcher.run("true", 5, 6)
    launcher.until(lambda: (6, "exited") in launcher.exited)
    assert (launcher.started, launcher.returned) == ([1, 3, 5, 6], [2, 4])


@pytest.mark.parametrize("launcher", [{"queue_timeout": "0.05"}], indirect=True)
def test_jobs_behind_a_long_one_are_returned_unasked(launcher):
    launcher.serve()
    launcher.run(WAIT_FOR_GO, 1, 2, 3)
    launcher.until(lambda: launcher.returned)
    assert (launcher.started, launcher.returned) == ([1], [2, 3])


def test_it_works_on_without_its_worker_and_takes_orders_from_the_next(launcher):
    launcher.serve()
    launcher.run(WAIT_FOR_GO, 1)
    launcher.until(lambda: launcher.started)
    launcher.link.close()
    assert not launcher.journal.take_over()

    launcher.link = socket.socket(socket.AF_UNIX)
    launcher.link.connect(launcher.address)
    launcher.order("recall", [1], True)
    launcher.until(lambda: launcher.exited)
    assert launcher.exited == [(1, "stopped")]


def stop_a_deaf_job(launcher, grace):
    """It ticks for as long as it lives after SIGTERM."""
    launcher.serve()
    launcher.run("trap 'asked=1' TERM; touch ticks; while :; do sleep 0.02; printf \"$asked\" >> ticks; done", 1)
    wait_until((launcher.folder / "ticks").exists, "the job to set its trap")
    launcher.order("recall", [1], True, grace)


@pytest.mark.parametrize("launcher", [{"grace": "600"}], indirect=True)
def test_a_stop_can_have_a_shorter_grace_than_the_usual(launcher):
    stop_a_deaf_job(launcher, grace=0)
    launcher.until(lambda: launcher.exited == [(1, "stopped")])


@pytest.mark.parametrize("launcher", [{"grace": "0"}], indirect=True)
@pytest.mark.parametrize("second", [("recall", [1], True, None), ("end",)], ids=lambda order: order[0])
def test_a_stop_can_have_a_longer_grace_which_a_later_stop_cuts_short(launcher, second):
    stop_a_deaf_job(launcher, grace=600)
    wait_until(lambda: (launcher.folder / "ticks").stat().st_size >= 5, "the job to outlive the usual grace")
    launcher.order(*second)
    launcher.until(lambda: launcher.exited == [(1, "stopped")])


def test_a_programs_variables_override_the_environment_but_not_the_workers(launcher):
    (environment := launcher.folder / "environment").write_text('{"RANK": "inherited", "KEPT": "kept"}')
    launcher.serve(REFAB_NODE="n1")
    for ticket, variables in enumerate(({"RANK": "3", "REFAB_NODE": "n2"}, {})):
        launcher.run("echo $RANK $KEPT $REFAB_NODE >> told", ticket, environment=str(environment), variables=variables)
    launcher.until(lambda: len(launcher.exited) == 2)
    assert (launcher.folder / "told").read_text() == "3 kept n1\ninherited kept n1\n"


def test_it_finishes_its_queue_alone_and_exits(launcher):
    launcher.serve()
    launcher.run("true", 1, 2, 3)
    launcher.link.close()
    assert launcher.process.wait(60) == 0
    launcher.until(lambda: len(launcher.exited) == 3)
    assert launcher.journal.take_over()


def test_a_job_that_terminates_its_launcher_is_lost_and_not_merely_interrupted(launcher):
    launcher.serve()
    launcher.run("kill $PPID; sleep 600", 1)
    launcher.until(lambda: launcher.exited)
    assert launcher.exited == [(1, "lost")]


def test_it_runs_nothing_for_a_shift_that_was_given_up(launcher):
    assert launcher.journal.take_over()
    launcher.process.send_signal(signal.SIGSTOP)  # Or it could be gone before the second order is sent.
    launcher.serve()
    launcher.run("touch ran", 1)
    launcher.process.send_signal(signal.SIGCONT)
    assert launcher.process.wait(60) == 0
    assert not (launcher.folder / "ran").exists()


def test_a_torn_line_costs_only_itself(tmp_path):
    (tmp_path / "journal").write_text('["intent",1,"7",1]\n["started",1,5.0,99]\n["exited",1,6\n')
    journal = Journal(tmp_path / "journal", "n1")
    assert (journal.read().started, journal.current.pid) == ([[1, 5.0]], 99)
    journal.close()


def test_output_after_a_pause_is_announced_so_that_the_worker_need_not_poll(launcher):
    launcher.serve()
    launcher.run(f"echo first; {WAIT_FOR_GO}; echo second; sleep 600", 1)
    wait_until((launcher.folder / "1-1.stdout.0").exists, "the first output")
    (launcher.folder / "go").touch()
    launcher.link.settimeout(60)
    while signs.MORE_OUTPUT not in launcher.link.recv(100):
        assert launcher.process.poll() is None
    assert (launcher.folder / "1-1.stdout.0").read_text() == "first\nsecond\n"
