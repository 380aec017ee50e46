"""What a pool does when its site, its pilots or the provisioner fail."""

from itertools import pairwise

import pytest

from refab_common.contracts.pools import AdmitWorker, PilotEnded
from refab_common.errors import Refused
from refab_worker.domain.notices import Drain

HOUR = 3600


def outcomes(cluster, job):
    return [attempt.outcome for attempt in cluster.job(job).attempts]


def test_a_pilot_that_dies_costs_its_jobs_no_retry(cluster, site):
    site.add(max_workers=1)
    job = cluster.submit(retries=0)
    (node,) = site.start()
    site.kill(node)
    cluster.advance(10)
    assert cluster.nodes() == ()

    site.start()
    cluster.finish(job)
    assert (cluster.job(job).state, outcomes(cluster, job)) == ("succeeded", ["lost", "exited"])
    assert (site.view().state, site.view().jobs.failed) == ("ready", 0)


def test_a_pilot_that_its_site_evicts_and_queues_again_is_replaced(cluster, site):
    site.add(workers=1)
    (pilot,) = site.jobs
    site.kill(*site.start())
    site.jobs[pilot] = "queued"
    cluster.advance(10)

    assert (len(site.jobs), pilot in site.jobs, site.view().state) == (1, False, "ready")


@pytest.mark.parametrize("had_joined", [True, False])
def test_one_worker_of_several_is_replaced_once_its_script_has_ended(cluster, site, had_joined):
    site.add(workers=2, nodes_per_request=2)
    (pilot,) = site.jobs
    for node in site.start(workers=1 + had_joined)[1:]:
        site.silence(node)
    cluster.advance(120)
    assert len(site.submitted) == 1

    site.exits[pilot] = 1
    cluster.advance(60)
    assert [order.nodes for order in site.orders()] == [2, 1]
    assert dict(site.view().workers) == {"asked": 2, "queued": 1, "active": 1, "unknown": 0}


def test_a_pilot_keeps_a_place_until_its_site_has_confirmed_its_end(cluster, site):
    site.add(workers=2, nodes_per_request=2)
    for node in site.start():
        site.drain(node)
    cluster.advance(60)

    assert (len(site.jobs), site.view().workers.asked, site.view().workers.queued) == (2, 2, 1)


def test_pilots_that_cannot_start_show_their_stderr_back_off_and_stop(cluster, site):
    site.ends_at_once, site.stderr = True, "python: not found"
    site.add(workers=8)
    cluster.advance(15)
    assert (site.view().state, len(site.submitted)) == ("backing-off", 8)
    assert site.view().reason.message.endswith("ended before a worker had joined\npython: not found")

    cluster.advance(24 * HOUR)
    pauses = [after - before for (before, _), (after, _) in pairwise(site.submitted[7:])]
    assert len(pauses) == 4
    assert all(after > 2 * before for before, after in pairwise(pauses))
    assert (site.view().state, site.view().workers.asked) == ("stopped", 0)

    site.ends_at_once = False
    site.change("resume")
    site.start()
    cluster.advance(10)
    assert (site.view().state, site.view().reason, len(site.jobs)) == ("ready", None, 8)


def test_a_pilot_that_runs_and_never_joins_is_cancelled(cluster, site):
    site.add(workers=1)
    (pilot,) = site.jobs
    site.jobs[pilot] = "running"
    cluster.advance(615)

    assert pilot not in site.jobs
    assert "no worker joined" in site.view().reason.message


@pytest.mark.parametrize("job_comes_first", [True, False])
def test_scaling_in_never_kills_a_worker_that_was_just_given_a_job(cluster, site, job_comes_first):
    site.add(workers=1)
    (node,) = site.start()
    worker = cluster.parts[f"worker:{node}"]
    worker.paused = True
    job = cluster.submit(rerun=False)
    cluster.tell(worker.name, Drain(), first=not job_comes_first)
    worker.paused = False
    cluster.settle()
    cluster.add_node("other")

    assert cluster.node_of(job) == (node if job_comes_first else "other")
    cluster.finish(job)
    assert outcomes(cluster, job) == ["exited"]


def test_scaling_in_cancels_only_pilots_that_no_worker_has_joined_from(cluster, site):
    site.add(max_workers=2)
    array = cluster.submit(array="1-2")
    cluster.advance(5)
    joining, queued = site.jobs
    cluster.ask(AdmitWorker(pilot=joining, key="000000"))
    site.trouble = "amnesia"
    cluster.change("cancel", array)

    with pytest.raises(Refused, match="no longer wanted"):
        cluster.ask(AdmitWorker(pilot=queued, key="000000"))
    site.trouble = None
    cluster.advance(10)
    assert list(site.jobs) == [joining]


def test_a_pilots_token_admits_only_as_many_workers_as_it_has_nodes(cluster, site):
    site.add(workers=1)
    (pilot,) = site.jobs
    assert cluster.ask(AdmitWorker(pilot=pilot, key="111111")) == cluster.ask(AdmitWorker(pilot=pilot, key="111111"))
    with pytest.raises(Refused, match="spent"):
        cluster.ask(AdmitWorker(pilot=pilot, key="222222"))


@pytest.mark.parametrize("trouble", ["error", "amnesia"])
def test_a_site_that_fails_or_lists_nothing_never_has_more_than_the_cap(cluster, site, trouble):
    site.add(max_workers=3)
    cluster.submit(array="1-100")
    cluster.advance(5)
    site.start()
    site.trouble = trouble
    cluster.advance(6 * 60)

    assert (len(site.submitted), len(site.jobs), len(cluster.running())) == (3, 3, 1)
    assert dict(site.view().workers) == {"asked": 3, "queued": 0, "active": 1, "unknown": 2}
    assert not cluster.published(PilotEnded)

    site.trouble = None
    cluster.advance(30)
    site.start()
    cluster.advance(5)
    assert (len(site.jobs), site.view().workers.queued, len(cluster.running())) == (3, 1, 2)


def test_a_site_that_is_down_gets_one_submission_and_no_more_until_it_is_back(cluster, site):
    site.trouble = "error"
    site.add(workers=50)
    cluster.advance(HOUR)
    assert (len(site.submitted), site.view().reason.code) == (1, "site-away")

    site.trouble = None
    cluster.advance(20)
    site.start()
    cluster.advance(100)
    assert len(site.jobs) == 50
    assert min(after - before for (before, _), (after, _) in pairwise(site.submitted)) >= 1


def test_a_pool_whose_site_is_gone_for_good_can_still_be_removed(cluster, site):
    site.add(workers=1)
    site.trouble = "error"
    site.change("remove")
    assert site.view().state == "removing"

    site.change("remove-now")
    assert not site.core.pools


def test_a_forced_removal_ends_even_if_its_cancel_was_lost_and_the_site_never_answers(cluster, site):
    site.add(workers=1)
    site.trouble, part = "error", cluster.parts["provisioner"]
    perform, part.perform = part.perform, lambda order: None
    site.change("remove-now")
    assert site.view().state == "removing"

    part.perform = perform
    cluster.advance(60)
    assert not site.core.pools


@pytest.mark.parametrize("reached_the_site", [True, False])
def test_a_crash_during_a_submission_neither_leaks_nor_doubles_a_pilot(cluster, site, reached_the_site):
    site.loses_replies = True
    site.add(workers=1)
    (pilot,) = site.jobs
    site.loses_replies, site.jobs = False, site.jobs if reached_the_site else {}
    cluster.restart("provisioner")
    cluster.advance(100)
    assert len(site.submitted) == 1

    cluster.advance(100)
    assert (len(site.jobs), pilot in site.jobs, site.view().workers.queued) == (1, reached_the_site, 1)


def test_a_submission_that_lands_after_its_pilot_was_given_up_is_cancelled(cluster, site):
    site.add(workers=1)
    (pilot,) = site.jobs
    site.jobs = {}
    cluster.advance(200)
    site.jobs |= {pilot: "queued", "somebody-elses": "queued"}
    cluster.advance(10)

    assert site.jobs.keys() == {site.orders()[-1].pilot, "somebody-elses"}


def test_pilots_that_die_as_soon_as_they_have_joined_back_off_and_stop(cluster, site):
    site.stderr = "Segmentation fault"
    site.add(workers=2, walltime="48h")
    for _ in range(HOUR // 5):
        cluster.advance(5)
        while "queued" in site.jobs.values():
            site.kill(*site.start())

    assert (site.view().state, site.view().workers.asked) == ("stopped", 0)
    assert site.view().reason.message.endswith("died soon after its worker had joined\nSegmentation fault")
    assert len(site.submitted) <= 12


def test_pilots_that_die_after_a_while_are_always_replaced(cluster, site):
    site.add(workers=1, walltime="48h")
    for _ in range(8):
        (node,) = site.start()
        cluster.advance(120)
        site.kill(node)
        cluster.advance(15)

    assert (site.view().state, len(site.submitted)) == ("ready", 9)


def test_no_service_keeps_a_record_of_an_ended_pilots_node(cluster, site):
    cluster.add_image("zip", {"gzip": 1})
    site.add(max_workers=1, fpgas={"emu": 1}, cluster="/site/node.yaml")
    job = cluster.submit(functions={"gzip": 1})
    (node,) = site.start()
    cluster.advance(30)
    cluster.change_node(node, labels={"zone": "a"})
    assert cluster.running() == [job]
    site.kill(node)
    cluster.advance(10)

    for service in ("scheduler", "inventory", "accelerator"):
        assert not [key for records in cluster.parts[service].stored.values() for key in records if node in key]
        cluster.restart(service)
    site.start()
    cluster.advance(30)
    cluster.finish(job)
    assert outcomes(cluster, job) == ["lost", "exited"]
