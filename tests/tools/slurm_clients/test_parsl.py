"""Parsl, which starts its workers in Slurm jobs that it calls blocks."""

TOOL = "parsl"
PROGRAM = "with_parsl.py"


def test_a_block_on_two_nodes_runs_apps_and_is_cancelled_at_the_end(tool):
    report = tool.report_of(PROGRAM, "two_nodes")

    jobs = tool.ended_jobs()
    number = jobs[0].id.partition(".")[0]
    assert report == {"workers": [["n1", number], ["n2", number]], "sum": 2470, "exit_code": 3}
    assert {job.state for job in jobs} == {"cancelled"}
    # Parsl passes --exclusive by default.
    assert all(job.spec.exclusive for job in jobs)


def test_a_failed_block_fails_the_apps_with_the_jobs_error_output(tool):
    error = tool.report_of(PROGRAM, "failed_block")

    first = tool.ended_jobs()[0]
    assert "there is no such module" in error
    assert f"job {first.id} with slurm status FAILED" in (tool.folder / "parsl.log").read_text()
    assert (first.state, first.exit_code) == ("failed", 7)
