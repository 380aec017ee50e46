"""The commands of a submit file that decide whether, when and for how long its job runs."""

import time

import pytest

from refab_common.errors import BadInput

ECHO = "executable = /bin/echo\n"
HELD_FOR_LONG = "(JobStatus == 5) && ((CurrentTime - EnteredCurrentStatus) > 1800)"
RUNS_FOR_LONG = "(JobStatus == 2) && (time() - EnteredCurrentStatus) > (2 * 3600)"


def specs(described):
    return [node.job.spec for node in described.nodes]


def test_a_noop_job_runs_nothing_and_touches_no_file(read):
    described = read(f"{ECHO}output = out\nnoop_job = $(Process) != 1\nqueue 3")
    assert [(spec.command[0], spec.stdout) for spec in specs(described)] == [
        ("true", None),
        ("/bin/echo", "out"),
        ("true", None),
    ]
    assert described.warnings == []


def test_a_noop_job_ends_with_its_exit_code(read):
    (spec,) = specs(read(f"{ECHO}noop_job = true\nnoop_job_exit_code = 3\nqueue"))
    assert spec.command == ("/bin/sh", "-c", "exit 3")


@pytest.mark.parametrize("moment", ["(QDate + 600)", "time() + 600", "CurrentTime + 10 * 60"])
def test_a_deferral_time_counts_from_now(read, moment):
    before = time.time()
    (spec,) = specs(read(f"{ECHO}deferral_time = {moment}\nqueue"))
    assert int(before) + 600 <= spec.begin <= time.time() + 600
    assert spec.start_by is None


def test_a_deferral_window_is_the_latest_start(read):
    described = read(f"{ECHO}deferral_time = 4000000000\ndeferral_window = 120\nqueue")
    assert [(spec.begin, spec.start_by) for spec in specs(described)] == [(4_000_000_000, 4_000_000_120)]
    assert described.warnings == []


@pytest.mark.parametrize(
    ("lines", "time_limit", "warnings"),
    [
        ("periodic_remove = false", None, 0),
        (f"periodic_remove = {RUNS_FOR_LONG}", 7200, 0),
        (f"+PeriodicRemove = {RUNS_FOR_LONG}\nallowed_job_duration = 60", 60, 0),
        ("periodic_remove = 90 < CurrentTime - JobCurrentStartDate\nallowed_job_duration = 600", 90, 0),
        ("periodic_remove = (RemoteWallClockTime - CumulativeSuspensionTime) >= 30", 30, 0),
        (f"periodic_remove = {HELD_FOR_LONG}", None, 1),
        (f"periodic_remove = ({HELD_FOR_LONG}) || ({RUNS_FOR_LONG})", 7200, 1),
        ("periodic_remove = (JobStatus == IDLE || JobStatus =?= 5) && time() - QDate > 86400", None, 1),
        ("periodic_remove = NumJobStarts > 10", None, 1),
        ("periodic_remove = MemoryUsage > 2 * RequestMemory", None, 1),
        (f"periodic_hold = {RUNS_FOR_LONG}", 7200, 0),
        (f"periodic_hold = {RUNS_FOR_LONG}\nperiodic_release = NumJobStarts < 5", 7200, 1),
        ("periodic_hold = MemoryUsage > RequestMemory", None, 1),
        ("allowed_job_duration = 60\nallowed_execute_duration = 600", 60, 0),
    ],
)
def test_a_periodic_time_limit_is_honoured_and_a_clean_up_draws_a_warning(read, lines, time_limit, warnings):
    described = read(f"{ECHO}{lines}\nqueue")
    assert (specs(described)[0].time_limit, len(described.warnings)) == (time_limit, warnings)


@pytest.mark.parametrize(
    "line",
    [
        "noop_job = DAG_STATUS == 0",
        "noop_job_exit_signal = 9\nnoop_job = true",
        "deferral_time = NextFullMoon",
        "periodic_remove = true",
        "periodic_remove = time() - QDate > 3600",
        "periodic_remove = time() - EnteredCurrentStatus > 3600",
        "periodic_remove = NumJobStarts > 0",
        f"periodic_remove = ({HELD_FOR_LONG}) || Converged =?= true",
        f"periodic_remove = ({RUNS_FOR_LONG}) && RemoteUserCpu < 10",
        "periodic_hold = true",
        "periodic_hold = RemoteUserCpu < 10",
        f"periodic_hold = ({RUNS_FOR_LONG}) && RemoteUserCpu < 10",
        "output_destination = osdf:///results/$(Process)",
        "cron_minute = 0",
        "remote_initialdir = /elsewhere",
    ],
)
def test_what_would_change_the_result_and_cannot_be_honoured_is_refused_with_its_line(read, line):
    with pytest.raises(BadInput, match=f"^given:2: {line.split()[0]}"):
        read(f"{ECHO}{line}\nqueue 2")


@pytest.mark.parametrize(("key", "operands"), [("periodic_remove", 990), ("periodic_hold", 300), ("on_exit_hold", 249)])
def test_a_long_chain_of_operators_is_refused_with_its_line(read, key, operands):
    with pytest.raises(BadInput, match=f"^given:2: {key}"):
        read(f"{ECHO}{key} = {'+'.join('a' * operands)}\nqueue")


def test_an_input_that_refab_cannot_fetch_stops_the_submission(read):
    described = read(f"{ECHO}transfer_input_files = a.txt, osdf:///data/b.csv\nqueue", {"a.txt": ""})
    [problem] = described.missing
    assert problem.startswith("given:2: Refab does not fetch osdf:///data/b.csv; download it")


def test_output_is_kept_across_restarts_if_the_file_says_so(read):
    erasing = [f"{ECHO}output = out\nerase_output_and_error_on_restart = {value}\nqueue" for value in (True, False)]
    assert [specs(read(text))[0].retry_output == "replace" for text in erasing] == [True, False]
