"""Jobs that have a region to themselves, users' own images, and the flow that places first."""

import pytest

from refab_accelerator.domain.settings import AcceleratorSettings
from refab_common.contracts import events
from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.requests.accelerator import AddImage, ChangeImage
from refab_common.errors import BadInput, NotFound
from refab_scheduler.domain.settings import SchedulerSettings
from refab_simulator.cluster import MemoryCluster
from refab_simulator.machine import Behaviour
from support.fixtures import fpga

FOREVER = float("inf")
REGION = ("fpga0", 0)


def region(cluster):
    return cluster.devices()[0].regions[0]


def resets(cluster):
    return len(cluster.machines["n1"].cards.resets)


def images(cluster, user):
    return [image.key for image in cluster.parts["accelerator"].core.list_images(user).images]


def story(cluster):
    told = ["allocation-failed", "region-locked", "allocation-granted", "reprogram-requested", "job-started"]
    return [sent.event.type for sent in cluster.events if sent.event.type in told]


@pytest.mark.parametrize("flow", ["rebuild", "place-first"])
def test_a_named_image_is_loaded_under_the_allocation_and_serves_nobody_else(flow):
    cluster = MemoryCluster(scheduler=SchedulerSettings(flow=flow))
    image = cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    job = cluster.submit(image=image)
    assert cluster.why(job).message == "zip is being loaded on n1/fpga0/0"
    cluster.advance(2)
    assert story(cluster) == ["allocation-granted", "reprogram-requested", "job-started"]

    cluster.submit(functions={"gzip": 1})
    cluster.advance(1000)
    assert (cluster.running(), region(cluster).state) == ([job], "held")


def test_placing_first_loads_a_function_under_an_allocation_and_reuses_it():
    cluster = MemoryCluster(scheduler=SchedulerSettings(flow="place-first"))
    cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(load_time=2)])
    cluster.submit(runtime=1, functions={"gzip": 1})
    cluster.advance(2.5)
    assert story(cluster) == ["allocation-granted", "reprogram-requested", "job-started"]
    assert region(cluster).functions["gzip"].used == 1

    cluster.submit(runtime=1, functions={"gzip": 1})
    cluster.advance(10)
    assert ([run.start for run in cluster.executions], len(cluster.loads)) == ([2, 3], 1)


def test_a_device_type_is_given_as_it_is_and_never_a_fixed_one(cluster):
    cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(loaded="zip"), fpga("fixed", loaded="zip", fixed=True)])
    first, second, odd = (cluster.submit(device_type=name) for name in ("emu", "emu", "u250"))
    cluster.advance(5)

    assert (cluster.running(), cluster.loads, resets(cluster), region(cluster).image) == ([first], [], 0, "zip")
    assert (cluster.why(second).code, cluster.why(odd).code) == ("regions-busy", "no-device")


def test_a_region_is_reset_between_users_but_not_between_the_jobs_of_one(cluster):
    image = cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga()])
    seen = []
    for owner, needs in [("ann", {"image": image})] * 2 + [
        ("bob", {"image": image}),
        ("bob", {"functions": {"gzip": 1}}),
    ]:
        job = cluster.submit(runtime=1, owner=owner, **needs)
        cluster.advance(5)
        seen.append((cluster.job(job).state, resets(cluster)))
    assert seen == [("succeeded", count) for count in (0, 0, 1, 2)]


def test_a_region_is_reset_at_once_after_a_hang(cluster):
    cluster.add_node("n1", devices=[fpga()])
    job = cluster.submit(device_type="emu", time_limit=5)
    cluster.advance(5)
    assert (cluster.job(job).reason.code, resets(cluster), region(cluster).reason) == ("time-limit", 1, None)


def test_a_region_is_read_again_after_a_job_that_loaded_its_own_file(cluster):
    image, own = cluster.add_image("zip", {"gzip": 2}), cluster.add_image("mine.bit", {}, owner="user")
    cluster.add_node("n1", devices=[fpga()])
    cluster.submit_spec(JobSpec(command=("job",), folder="/", image=image), Behaviour(1, loads=own))
    cluster.advance(5)
    assert (region(cluster).image, region(cluster).state) == (None, "blank")

    job = cluster.submit(image=image)
    cluster.advance(1)
    assert (cluster.running(), len(cluster.loads)) == ([job], 2)


def test_a_stream_of_functions_does_not_starve_a_job_that_wants_the_region(cluster):
    cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(load_time=1)])
    streams = [cluster.submit(array="1-500", runtime=runtime, functions={"gzip": 1}) for runtime in (3, 3.7)]
    cluster.advance(5)
    job = cluster.submit(runtime=1, device_type="emu", owner="ann")
    cluster.advance(60)
    assert (cluster.job(job).state, cluster.job(streams[0]).state) == ("succeeded", "running")


def test_a_job_cancelled_during_its_load_frees_the_region_only_after_it(cluster):
    image = cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(load_time=10)])
    cluster.change("cancel", cluster.submit(image=image))
    cluster.submit(device_type="emu", owner="ann")
    cluster.advance(FOREVER)
    assert [run.start for run in cluster.executions] == [10]


def test_a_load_that_fails_moves_the_job_to_another_region(cluster):
    image = cluster.add_image("zip", {"gzip": 2})
    cluster.add_node("n1", devices=[fpga(fail_loads=99), fpga("good")])
    job = cluster.submit(image=image, runtime=1)
    cluster.advance(5)
    assert [load.region.device for load in cluster.loads] == ["fpga0", "fpga0", "good"]
    assert (cluster.job(job).state, len(cluster.job(job).attempts), region(cluster).state) == (
        "succeeded",
        1,
        "quarantined",
    )


def test_own_images_of_one_name_are_private_and_serve_no_function(cluster):
    cluster.add_node("n1", devices=[fpga()])
    ann, bob = (cluster.add_image("vadd.xclbin", {"vadd": 1}, owner=user) for user in ("ann", "bob"))
    cluster.submit(runtime=1, image=ann, owner="ann")
    job = cluster.submit(functions={"vadd": 1}, owner="ann")
    cluster.advance(100)

    assert (cluster.why(job).code, region(cluster).image, region(cluster).functions) == ("no-image", "vadd.xclbin", {})
    assert [images(cluster, user) for user in ("ann", "bob", None)] == [[ann.key], [bob.key], []]
    with pytest.raises(NotFound):
        cluster.ask(ChangeImage(image=ann.key, action="remove", user="bob"))


def test_an_own_image_is_known_by_its_content(cluster):
    first = cluster.add_image("vadd.xclbin", {}, owner="ann")
    cluster.ask(AddImage(image=first.model_copy(update={"name": "copy.xclbin"})))
    rebuilt = cluster.ask(AddImage(image=first.model_copy(update={"file": "0" * 64})))
    assert sorted(images(cluster, "ann")) == sorted([first.key, rebuilt.key])
    with pytest.raises(BadInput, match="has no file"):
        cluster.ask(AddImage(image=first.model_copy(update={"file": None})))


def test_an_own_image_expires_only_once_no_job_needs_it():
    cluster = MemoryCluster(accelerator=AcceleratorSettings(own_image_expiry=100))
    cluster.add_node("n1", devices=[fpga()])
    needed, unused = (cluster.add_image(name, {}, owner="user") for name in ("needed.bit", "unused.bit"))
    job = cluster.submit(runtime=10, image=needed, hold=True)

    def unused_files():
        cluster.restart("accelerator")
        return cluster.parts["accelerator"].core.unused_files((needed.file, unused.file)).digests

    cluster.advance(99)
    assert unused_files() == ()
    cluster.advance(901)
    assert unused_files() == (unused.file,)
    cluster.change("release", job)
    cluster.advance(109)
    assert unused_files() == (unused.file,)
    cluster.advance(1)
    assert (unused_files(), images(cluster, "user")) == ((needed.file, unused.file), [])
    assert [event.image for event in cluster.published(events.ImageRemoved)] == [unused.key, needed.key]


def test_a_waiting_job_gets_the_image_that_has_replaced_the_one_it_named(cluster):
    job = cluster.submit(image=cluster.add_image("design", {"A": 1}))
    mended = cluster.add_image("design", {"A": 2})
    cluster.add_node("n1", devices=[fpga()])
    cluster.advance(1)
    assert (cluster.running(), cluster.machines["n1"].content["fpga0", 0]) == ([job], mended)
