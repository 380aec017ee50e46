"""What `on_exit_remove`, `on_exit_hold`, `periodic_release` and `should_transfer_files` make of a job."""

import pytest

from refab_common.errors import BadInput
from refab_simulator.machine import Behaviour

HOLD_ON_FAILURE = "on_exit_hold = (ExitBySignal == True) || (ExitCode != 0)\n"


@pytest.fixture
def spec_of(read):
    def spec_of(lines, queue="queue"):
        return read(f"executable = /bin/true\n{lines}\n{queue}", {"data": "", "sub/data": ""}).nodes[0].job.spec

    return spec_of


@pytest.fixture
def submit(cluster, spec_of):
    cluster.add_node("n1", cpus=4)
    return lambda *lines: cluster.submit_spec(spec_of(*lines), Behaviour()).id


@pytest.mark.parametrize(
    ("lines", "exit_codes", "state"),
    [
        ("on_exit_remove = (ExitCode == 0)", [1, 7, 255, 0], "succeeded"),
        ("on_exit_remove = (ExitBySignal == False) && (ExitCode =?= 0)", [1, 0], "succeeded"),
        ("on_exit_remove = ExitCode != 75", [75, 75, 74], "failed"),
        ("on_exit_remove = ExitCode == 0 || NumJobStarts >= 3", [1, 1, 1], "failed"),
        ("on_exit_remove = 2 < MY.NumJobCompletions", [0, 0, 0], "succeeded"),
        ("on_exit_remove = True\non_exit_hold = False\nperiodic_release = False", [1], "failed"),
        ("on_exit_remove = ExitCode == 9\nmax_retries = 2", [1, 1, 1], "failed"),
        ("on_exit_remove = ExitCode == 9\nmax_retries = 2", [1, 9], "failed"),
        ("on_exit_remove = ExitCode == 9\nmax_retries = 2", [1, 0], "succeeded"),
        ("retry_until = 5\nmax_retries = 9", [1, 2, 5], "failed"),
        ("success_exit_code = 3", [1, 3], "failed"),
        ("on_exit_hold = ExitCode == 4\nmax_retries = 3", [1, 4], "held"),
        ("on_exit_hold = ExitCode == 0", [0], "held"),
        (HOLD_ON_FAILURE + "on_exit_remove = ExitCode == 0", [1], "held"),
        (HOLD_ON_FAILURE + "periodic_release = NumHolds < 3", [1, 1, 1], "held"),
        (HOLD_ON_FAILURE + "periodic_release = JobStatus == 5 && ExitCode == 2", [2, 2, 1], "held"),
        (HOLD_ON_FAILURE + "periodic_release = HoldReasonCode == 13", [1], "held"),
        (HOLD_ON_FAILURE + "on_exit_hold_subcode = 2\nperiodic_release = HoldReasonSubCode =?= 2", [1, 0], "succeeded"),
        (HOLD_ON_FAILURE + "periodic_release = HoldReasonSubCode =?= 2", [1], "held"),
        (HOLD_ON_FAILURE + "periodic_release = MemoryUsage > 5", [1], "held"),
        ("+OnExitRemove = ExitCode == 0", [1, 0], "succeeded"),
    ],
)
def test_a_job_runs_as_often_as_its_expressions_say(cluster, submit, lines, exit_codes, state):
    job = submit(lines)
    for exit_code in exit_codes:
        assert cluster.job(job).state == "running"
        cluster.finish(job, exit_code)
        cluster.advance(3)
    assert (cluster.job(job).state, len(cluster.job(job).attempts)) == (state, len(exit_codes))


@pytest.mark.parametrize(
    ("expression", "runs_again"),
    [("ExitCode == 0", []), ("ExitCode =?= 0", [(129, 255)]), ("ExitSignal =!= 11", [(139, 139)])],
)
def test_a_job_that_a_signal_ended_has_no_exit_code(spec_of, expression, runs_again):
    rules = spec_of(f"on_exit_remove = {expression}").exit_rules
    assert [rule.statuses for rule in rules if rule.ending == "signal"] == runs_again


def test_each_job_of_an_array_is_released_after_its_own_delay_even_across_a_restart(cluster, submit):
    release = "periodic_release = (NumJobStarts < 2) && ((CurrentTime - EnteredCurrentStatus) > 10 * 60)"
    array = submit(HOLD_ON_FAILURE + release, "queue 2")
    first, second = f"{array}.0", f"{array}.1"
    cluster.finish(first, 1)
    cluster.advance(100)
    cluster.finish(second, 1)
    cluster.restart("scheduler")
    cluster.advance(498)
    assert (cluster.running(), cluster.job(first).state) == ([], "pending")
    assert "periodic_release lets it run again in" in cluster.why(first).message
    cluster.advance(4)
    assert cluster.running() == [first]
    cluster.advance(100)
    cluster.finish(first, 0)
    cluster.finish(second, 1)
    cluster.advance(1000)
    assert (cluster.job(first).state, cluster.job(second).state) == ("succeeded", "held")
    assert cluster.why(second).message == "exited with 1 on n1, and its on_exit_hold is true"
    cluster.change("release", second)
    assert cluster.running() == [second]


def test_a_hold_for_a_missing_folder_is_released_but_one_by_the_user_is_not(cluster, submit):
    job = submit("periodic_release = time() - EnteredCurrentStatus > 60")
    cluster.finish(job, None, "missing-folder")
    cluster.advance(62)
    assert cluster.running() == [job]
    cluster.finish(job, None, "missing-folder")
    cluster.change("hold", job)
    cluster.advance(1000)
    assert cluster.job(job).state == "held"


def test_a_job_that_never_leaves_is_held_at_last_and_can_be_cancelled(cluster, submit, monkeypatch):
    monkeypatch.setattr("refab_scheduler.domain.attempts.exit_rules.TRIES_BEFORE_HOLD", 3)
    job = submit("on_exit_remove = False")
    for _ in range(3):
        cluster.finish(job, 1)
    assert (cluster.job(job).state, cluster.why(job).message[-25:]) == ("held", "it has been tried 3 times")
    cluster.change("release", job)
    cluster.change("cancel", job)
    cluster.advance(60)
    assert cluster.job(job).state == "cancelled"


@pytest.mark.parametrize(
    "line",
    [
        "on_exit_remove = RemoteWallClockTime > 60",
        "on_exit_hold = (time() - JobStartDate) < 60",
        "on_exit_hold = (time() - EnteredCurrentStatus) < 60",
        "on_exit_remove = ExitCode == NumJobStarts",
        "on_exit_remove = ExitCode % 2 == 0",
        "on_exit_remove = ExitCode",
        'on_exit_remove = ExitCode == "0"',
        "retry_until = " + " || ".join(f"ExitCode == {code}" for code in range(9)),
    ],
)
def test_any_other_expression_is_refused(spec_of, line):
    with pytest.raises(BadInput, match=f"^given:2: {line.split()[0]}: "):
        spec_of(line)


def test_any_other_periodic_release_draws_a_warning(read):
    described = read("shell = true\nperiodic_release = (time() - EnteredCurrentStatus) > 60 * NumJobStarts\nqueue")
    (warning,) = described.warnings
    assert warning.startswith("given:2: periodic_release: it is ignored, so a held job waits for `refab release ID`")


@pytest.mark.parametrize(
    ("lines", "place"),
    [
        ("", "folder"),
        ("should_transfer_files = NO\ntransfer_input_files = data", "folder"),
        ("should_transfer_files = YES", "sandbox"),
        ("should_transfer_files = IF_NEEDED", "either"),
        ("should_transfer_files = if_needed\ntransfer_input_files = sub/data", "either"),
        ("transfer_input_files = ./data, sub\ntransfer_output_files = out", "either"),
        ("transfer_input_files = sub/data", "sandbox"),
        ("transfer_input_files = sub/", "sandbox"),
        ('should_transfer_files = IF_NEEDED\ntransfer_output_remaps = "a = b"', "sandbox"),
        ("checkpoint_exit_code = 85", "sandbox"),
    ],
)
def test_a_job_may_run_in_place_only_if_no_transfer_has_to_move_its_files(spec_of, tmp_path, lines, place):
    spec = spec_of(lines)
    expected = {"folder": (False, None), "sandbox": (True, None), "either": (True, tmp_path.stat().st_ino)}
    assert (spec.has_sandbox, spec.folder_inode) == expected[place]
