"""Functions and reprogramming, on the in-memory cluster."""

from refab_common.contracts import events
from refab_common.contracts.resources import RegionId
from support.fixtures import fpga

FOREVER = float("inf")


def test_a_failed_allocation_causes_a_load_and_a_rebuild(cluster):
    cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    job = cluster.submit(functions={"gzip": 1})
    assert cluster.why(job).message == "zip is being loaded on n1/fpga0/0"
    assert cluster.devices()[0].regions[0].state == "loading"
    cluster.advance(2)

    by_id = {sent.id: sent for sent in cluster.events}
    sent, causes = next(sent for sent in cluster.events if sent.event.type == "job-started"), []
    while sent := by_id.get(sent.cause):
        causes.insert(0, sent.event.type)
    load = ["region-lock-requested", "region-locked", "reprogram-requested", "region-read-back"]
    start = ["build-requested", "allocation-requested", "allocation-granted", "jobs-assigned"]
    assert causes == ["allocation-failed", *load, *start]
    story = ["allocation-failed", "reprogram-requested", "device-reprogrammed", "job-started"]
    assert [sent.event.type for sent in cluster.events if sent.event.type in story] == story
    first, rebuild = cluster.published(events.BuildRequested)
    assert (rebuild.rebuild, rebuild.job, rebuild.shape, str(rebuild.region)) == (True, job, first.shape, "n1/fpga0/0")


def test_an_image_of_two_and_four_serves_six_jobs_at_once(cluster):
    cluster.add_image("mixed", {"A": 2, "B": 4})
    cluster.add_node("n1", devices=[fpga()])
    arrays = [cluster.submit(array="1-5", functions={name: 1}) for name in "AB"]
    cluster.advance(1)

    assert [cluster.job(array).counts["running"] for array in arrays] == [2, 4]
    assert {name: use.used for name, use in cluster.devices()[0].regions[0].functions.items()} == {"A": 2, "B": 4}
    assert (len(cluster.loads), cluster.why(arrays[0] + ".3").code) == (1, "function-busy")


def test_twenty_waiting_jobs_cause_only_the_loads_that_they_need(cluster):
    cluster.add_image("six", {"f": 6})
    cluster.add_node("n1", cpus=64, devices=[fpga(f"fpga{at}", load_time=1) for at in range(20)])
    for _ in range(20):
        cluster.submit(functions={"f": 1})
    cluster.advance(5)
    assert (len(cluster.running()), len(cluster.loads)) == (20, 4)


def test_no_more_is_loaded_than_the_cpus_can_use(cluster):
    cluster.add_image("two", {"f": 2})
    cluster.add_node("n1", cpus=2, devices=[fpga(regions=8)])
    cluster.submit(array="1-20", runtime=1, functions={"f": 1})
    cluster.advance(FOREVER)
    assert (len(cluster.executions), len(cluster.loads)) == (20, 1)


def test_a_function_that_no_image_offers_waits_for_one(cluster):
    cluster.add_node("n1", devices=[fpga()])
    job = cluster.submit(functions={"fft": 1})
    cluster.advance(FOREVER)
    assert cluster.job(job).reason.model_dump() == {"code": "no-image", "message": "no image offers the function fft"}

    cluster.add_image("other", {"fft": 1}, type="u250")
    assert (cluster.why(job).code, cluster.loads) == ("no-device", [])
    cluster.add_image("fft", {"fft": 1})
    cluster.advance(0)
    assert cluster.running() == [job]


def test_a_region_is_not_reprogrammed_while_one_of_its_functions_is_allocated(cluster):
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", devices=[fpga(loaded="a")])
    first, second = cluster.submit(functions={"A": 1}), cluster.submit(functions={"B": 1})
    cluster.advance(3600)
    assert (cluster.loads, cluster.running()) == ([], [first])

    cluster.finish(first)
    cluster.advance(0)
    assert cluster.running() == [second]


def test_a_fixed_device_serves_its_functions_and_is_never_reprogrammed(cluster):
    cluster.add_image("a", {"A": 1})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", devices=[fpga(loaded="a", fixed=True)])
    served, other = cluster.submit(runtime=1, functions={"A": 1}), cluster.submit(functions={"B": 1})
    cluster.tell("inventory", events.RegionLockRequested(region=RegionId(node="n1", device="fpga0", index=0)))
    cluster.advance(FOREVER)

    assert (cluster.job(served).state, cluster.why(other).code, cluster.loads) == ("succeeded", "no-device", [])
    assert cluster.published(events.RegionLockRefused)[0].reason.message == "n1/fpga0/0 is on a fixed device"


def test_failed_loads_are_tried_again(cluster):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga(fail_loads=3)])
    job = cluster.submit(functions={"A": 1})
    cluster.advance(0)
    assert cluster.why(job).code == "load-failed"
    cluster.advance(FOREVER)
    assert ([load.failed for load in cluster.loads], cluster.running()) == ([True, True, True, False], [job])


def test_after_a_failed_load_another_region_is_preferred(cluster):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga("bad", fail_loads=99), fpga("good")])
    job = cluster.submit(functions={"A": 1})
    cluster.advance(5)
    assert (cluster.running(), cluster.loads[-1].region.device) == ([job], "good")


def test_a_job_gets_all_of_its_functions_on_one_node(cluster):
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("small", devices=[fpga()])
    cluster.add_node("large", devices=[fpga(regions=3)])
    cluster.submit(functions={"A": 3, "B": 1})
    cluster.advance(1)

    (run,) = cluster.executions
    assert (run.allocation.node, sorted(held.function for held in run.allocation.instances)) == ("large", [*"AAAB"])
    assert {load.region.node for load in cluster.loads} == {"large"}


def test_a_fresh_load_is_kept_for_the_jobs_that_it_was_made_for(cluster):
    cluster.add_image("a", {"A": 1})
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    first = cluster.submit(functions={"A": 1})
    cluster.advance(1)
    cluster.submit(functions={"A": 1}, owner="other")
    cluster.advance(1)
    assert cluster.running() == [first]


def test_a_stream_of_one_function_does_not_starve_another(cluster):
    cluster.add_image("a", {"A": 2})
    cluster.add_image("b", {"B": 1})
    cluster.add_node("n1", devices=[fpga(load_time=1)])
    stream = cluster.submit(array="1-1000", runtime=3, functions={"A": 1})
    cluster.advance(5)
    rare = cluster.submit(runtime=1, functions={"B": 1})
    cluster.advance(200, until=lambda: cluster.job(rare).state == "succeeded")
    assert (cluster.job(rare).state, cluster.job(stream).counts["pending"] > 800) == ("succeeded", True)
