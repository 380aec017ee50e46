"""Whose turn it is: priorities, fair share, reservations and backfill."""

import random

import pytest

from support.fixtures import cluster_with, fpga, starts

HOUR = 3600


def stream(cluster, until, every, lengths, **spec):
    """Small jobs, submitted one by one and faster than they can run."""
    for at in range(int(until / every)):
        cluster.later(at * every, lambda: cluster.submit(runtime=next(lengths), **spec))


def endless(seed, longest):
    chance = random.Random(seed)
    while True:
        yield chance.uniform(0.05, 1) * longest


@pytest.mark.heavy
@pytest.mark.parametrize("hint", [{}, {"time_limit": 100}, {"estimate": 1}])
@pytest.mark.parametrize("whole", [{"cpus": 4}, {"cpus": 4, "gang": 3}, {"cpus": 1, "gang": 12, "time_limit": 60}])
@pytest.mark.parametrize("owner", ["user", "other"])
def test_a_whole_cluster_job_starts_amid_a_stream_of_small_ones(cluster, hint, whole, owner):
    for name in ("n1", "n2", "n3"):
        cluster.add_node(name, cpus=4)
    stream(cluster, until=700, every=3.5, lengths=endless(1, 100), **hint)
    cluster.advance(200)
    job = cluster.submit(runtime=1, owner=owner, **whole)
    cluster.advance(450)

    assert cluster.job(job).state == "succeeded"
    assert cluster.views.totals().jobs["pending"] > 10


@pytest.mark.parametrize("whole", [{"gang": 4}, {"cpus": 4, "functions": {"A": 1}}])
def test_neither_a_cap_nor_a_load_costs_a_wide_job_its_reservation(whole):
    cluster = cluster_with(plugins={"node-cap": {"jobs": 4}})
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", cpus=4, devices=[fpga(load_time=1)])
    stream(cluster, until=400, every=4, lengths=endless(1, 40))
    cluster.advance(50)
    job = cluster.submit(runtime=1, **whole)
    cluster.advance(300)
    assert cluster.job(job).state == "succeeded"


def test_a_restart_does_not_forget_which_jobs_came_after_a_reservation(cluster):
    cluster.add_node("n1", cpus=2)
    service, wide = cluster.submit(), cluster.submit(cpus=2)
    cluster.advance(100)
    late = cluster.submit()
    cluster.advance(100)
    cluster.restart("scheduler")
    small = cluster.submit()
    cluster.finish(service)
    cluster.advance(10_000)
    assert (cluster.running(), cluster.why(small).ahead) == ([late], wide)


@pytest.mark.parametrize("runtime", [0.01, 30])
def test_a_wide_job_does_not_wait_for_the_end_of_an_older_array(runtime):
    cluster = cluster_with()
    cluster.add_node("n1", cpus=4)
    cluster.submit(array="1-1000000", runtime=runtime)
    cluster.advance(1.5 * runtime)
    job = cluster.submit(cpus=4)
    cluster.advance(2 + 3 * runtime)
    assert cluster.running() == [job]


def test_a_wide_job_starts_amid_small_ones_for_gpus_and_functions_too(cluster):
    cluster.add_image("four", {"A": 4})
    cluster.add_node("n1", cpus=32, gpus=4, devices=[fpga(loaded="four", fixed=True)])
    stream(cluster, until=300, every=2, lengths=endless(2, 20), gpus=0.5, functions={"A": 1})
    cluster.advance(50)
    jobs = [cluster.submit(gpus=4, runtime=1), cluster.submit(functions={"A": 4}, runtime=1)]
    cluster.advance(200)
    assert [cluster.job(job).state for job in jobs] == ["succeeded"] * 2


@pytest.fixture(params=["default", "easy"])
def reserved(request):
    """Job 1 has 6 of 10 CPUs for an hour, and job 2 waits for 8."""
    cluster = cluster_with(extends=request.param)
    cluster.add_node("n1", cpus=10)
    cluster.submit(cpus=6, time_limit=HOUR, runtime=HOUR)
    cluster.submit(cpus=8, time_limit=HOUR)
    return cluster


@pytest.mark.parametrize(
    ("spec", "goes_first"),
    [
        ({"cpus": 4, "time_limit": HOUR}, True),
        ({"cpus": 4, "time_limit": HOUR + 1}, False),
        ({"cpus": 2, "time_limit": 9 * HOUR}, True),
        ({"cpus": 2}, True),
        ({"cpus": 3}, False),
        ({"cpus": 3, "estimate": 1}, False),
    ],
)
def test_a_job_goes_first_only_if_it_cannot_delay_the_reserved_one(reserved, spec, goes_first):
    job = reserved.submit(**spec)
    assert (job in reserved.running()) == goes_first
    reserved.advance(HOUR)
    assert starts(reserved)["2"] == HOUR


def test_what_a_reservation_leaves_over_is_given_away_only_once(reserved):
    reserved.submit(array="1-4")
    assert reserved.running() == ["1", "3.1", "3.2"]


@pytest.mark.parametrize("action", ["cancel", "hold"])
def test_a_reservation_ends_with_its_job(reserved, action):
    job = reserved.submit(cpus=4)
    reserved.change(action, "2")
    assert reserved.running() == ["1", job]


def test_a_reservation_stands_after_a_restart(reserved):
    job = reserved.submit(cpus=4)
    reserved.restart("scheduler")
    reserved.advance(60)
    assert (reserved.why(job).code, reserved.why("2").expected_start) == ("reserved", HOUR)


def test_a_job_that_never_ends_does_not_make_a_reservation_idle_its_node(cluster):
    cluster.add_node("n1", cpus=4)
    service, wide = cluster.submit(), cluster.submit(cpus=4)
    small = cluster.submit(array="1-300", runtime=5)
    cluster.advance(600)
    assert cluster.job(small).state == "succeeded"

    cluster.submit(array="1-300", runtime=5)
    cluster.finish(service)
    cluster.advance(10)
    assert cluster.running() == [wide]


def test_a_job_that_fits_nowhere_reserves_nothing(cluster):
    cluster.add_node("n1", cpus=2)
    cluster.submit(cpus=3)
    cluster.submit(gang=3)
    cluster.submit(require="zone=moon")
    job = cluster.submit(cpus=2)
    assert cluster.running() == [job]


def test_fifo_lets_nothing_overtake():
    cluster = cluster_with(extends="fifo")
    cluster.add_node("n1", cpus=2)
    jobs = [
        cluster.submit(runtime=1, time_limit=1, owner=owner, cpus=1 + at % 2) for at, owner in enumerate("aaabbaba")
    ]
    assert (cluster.why(jobs[2]).code, cluster.why(jobs[2]).ahead) == ("in-order", jobs[1])
    cluster.advance(60)
    assert list(starts(cluster)) == jobs


def test_short_jobs_go_first_until_a_long_one_is_due(cluster):
    cluster.add_node("n1", cpus=1)
    cluster.submit(runtime=HOUR)
    cluster.advance(HOUR)
    cluster.submit(runtime=50)
    long = cluster.submit(time_limit=9 * HOUR)
    stream(cluster, until=HOUR, every=50, lengths=iter(lambda: 50, None), time_limit=300)
    cluster.advance(HOUR)
    assert starts(cluster)[long] - HOUR == pytest.approx(HOUR / 2, abs=50)


def seconds_used(cluster, since):
    runs = [run for run in cluster.executions if run.start >= since and run.end]
    owners = {job: cluster.job(job).owner for job in {run.job.partition(".")[0] for run in runs}}
    totals = dict.fromkeys(owners.values(), 0)
    for run in runs:
        totals[owners[run.job.partition(".")[0]]] += (run.end - run.start) * run.allocation.cpus
    return totals


@pytest.mark.parametrize(("shares", "ratio"), [({}, 1), ({"ann": 3}, 3)])
@pytest.mark.parametrize("arrays", [True, False])
def test_users_with_backlogs_get_their_shares_whatever_their_jobs_are_like(shares, ratio, arrays):
    cluster = cluster_with(plugins={"fair-share": {"shares": shares}})
    cluster.add_node("n1", cpus=4)
    for owner, spec, count in (("ann", {"runtime": 100}, 130), ("bob", {"runtime": 150, "cpus": 2}, 35)):
        for _ in range(1 if arrays else count):
            cluster.submit(owner=owner, array=f"1-{count}" if arrays else None, **spec)
    cluster.advance(HOUR)
    used = seconds_used(cluster, since=HOUR / 3)
    assert used["ann"] / used["bob"] == pytest.approx(ratio, rel=0.25)


@pytest.mark.parametrize(("pause", "first"), [(0, "bob"), (20 * HOUR, "ann")])
def test_past_use_counts_against_a_user_until_it_has_decayed(pause, first):
    cluster = cluster_with(plugins={"fair-share": {"half_life": "1h"}})
    cluster.add_node("n1", cpus=1)
    cluster.submit(owner="ann", runtime=HOUR)
    cluster.advance(HOUR + pause)
    cluster.restart("scheduler")
    cluster.submit(owner="cem", runtime=HOUR)
    cluster.submit(owner="ann")
    cluster.advance(60)
    cluster.submit(owner="bob")
    cluster.advance(HOUR)
    assert [cluster.job(job).owner for job in cluster.running()] == [first]


def test_a_newcomer_is_due_at_once_behind_a_user_who_has_had_the_cluster_for_long(cluster):
    cluster.add_node("n1", cpus=2)
    cluster.submit(owner="cem", runtime=24 * HOUR)  # Jobs are now due only after half a day.
    cluster.advance(24 * HOUR + 1)
    cluster.submit(owner="ann", runtime=HOUR, array="1-100")
    cluster.advance(20.5 * HOUR)
    cluster.restart("scheduler")
    job = cluster.submit(owner="bob", runtime=HOUR)
    cluster.advance(HOUR)
    assert job in cluster.running()


def test_a_newcomer_does_not_wait_behind_days_of_backlog(cluster):
    cluster.add_node("n1", cpus=1)
    for _ in range(100):
        cluster.submit(owner="ann", runtime=2 * HOUR)
    cluster.advance(101 * HOUR)
    job = cluster.submit(owner="bob")
    cluster.advance(3 * HOUR)
    assert cluster.running() == [job]
