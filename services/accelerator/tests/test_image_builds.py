"""Images that are built from source when a job needs them."""

import pytest

from refab_accelerator.domain.build_tools import RecordNodeLabels
from refab_accelerator.domain.image_builds import UNUSED_RESULTS_KEPT
from refab_common.contracts import events
from refab_common.contracts.image_builds import BuildImage, ImageBuildFailed, ImageBuildRequested, ImageBuilt
from refab_common.contracts.policy import Namespace
from refab_common.contracts.requests.accelerator import ChangeImage
from refab_common.contracts.requests.scheduler import SetNamespace
from refab_common.core import Input
from refab_common.errors import Forbidden, NotFound, Refused
from refab_simulator.machine import Behaviour
from support.fixtures import fpga

QUICK, FAILING = Behaviour(1), Behaviour(1, exit_code=2)


@pytest.fixture
def lab(cluster):
    cluster.add_node("n1", cpus=32, devices=[fpga()], labels={"yosys": "0.23"})
    return cluster


def add_crc(cluster, text="v1", build=None, cpus=1):
    return cluster.add_image_source("crc", {"crc32": 2}, text, build=build, require=["yosys"], cpus=cpus)


def submit(cluster, **options):
    return cluster.submit(functions={"crc32": 1}, **options)


def status(cluster):
    return cluster.parts["accelerator"].core.list_images(None).builds["crc"]


def loaded_files(cluster):
    return [event.image.file for event in cluster.published(events.DeviceReprogrammed)]


def test_twenty_waiting_jobs_cause_one_build_and_no_lock_until_it_ends(lab):
    add_crc(lab)
    assert not lab.published(ImageBuildRequested)

    jobs = [submit(lab, runtime=1, owner=f"user{number}") for number in range(20)]
    lab.advance(600)

    (request,) = lab.published(ImageBuildRequested)
    build_job = lab.job(status(lab).job)
    assert (request.tools, build_job.owner, build_job.state) == ({"yosys": "0.23"}, "operator", "running")
    assert {(lab.why(job).code, lab.why(job).message) for job in jobs} == {
        ("image-building", f"image crc is being built by job {build_job.id}")
    }
    assert not lab.published(events.RegionLockRequested)

    lab.finish(build_job.id)
    lab.advance(600)

    assert {lab.job(job).state for job in jobs} == {"succeeded"}
    story = ("allocation-failed", "image-build-requested", "image-built", "device-reprogrammed", "build-requested")
    told = iter(sent.event.type for sent in lab.events)
    assert all(kind in told for kind in story)


def test_a_submit_does_not_warn_of_an_image_that_only_has_to_be_built(lab):
    add_crc(lab)
    spec = lab.job(submit(lab)).spec
    assert lab.submit_spec(spec, Behaviour()).warnings == ()


def test_a_region_serves_other_jobs_during_a_build(lab):
    lab.add_image("zip", {"gzip": 1})
    add_crc(lab)
    submit(lab)
    other = lab.submit(runtime=1, functions={"gzip": 1})
    lab.advance(5)
    assert (lab.job(other).state, status(lab).state) == ("succeeded", "building")


def test_a_failed_build_shows_its_error_and_waits_for_corrected_sources(lab):
    add_crc(lab, "broken", FAILING)
    job = submit(lab, runtime=1)
    lab.advance(10)
    submit(lab, runtime=1, owner="another")
    add_crc(lab, "broken", FAILING)
    lab.advance(100_000)

    assert len(lab.published(ImageBuildRequested)) == len(lab.published(ImageBuildFailed)) == 1
    assert lab.why(job).code == "image-build-failed"
    assert lab.why(job).message == "the build of image crc failed (job 2: exited with 2 on n1):\ntop.v:3: syntax error"

    add_crc(lab, "corrected", QUICK)
    lab.advance(10)
    assert lab.job(job).state == "succeeded"


def test_an_operator_can_retry_a_failed_or_cancelled_build(lab):
    add_crc(lab)
    job = submit(lab, runtime=1)
    lab.change("cancel", status(lab).job)
    assert "cancelled by user" in lab.why(job).message

    assert lab.ask(BuildImage(image="crc")).state == "building"
    lab.settle()
    lab.finish(status(lab).job)
    lab.advance(10)

    assert lab.job(job).state == "succeeded"
    assert lab.ask(BuildImage(image="crc")).state == "built"
    assert len(lab.published(ImageBuildRequested)) == 2


def test_the_first_source_can_be_built_without_a_word_from_the_inventory(lab):
    lab.parts["accelerator"].inbox.append(Input(RecordNodeLabels(has_missed_nodes=True)))  # As at the service's start.
    lab.deliver("accelerator")
    lab.settle()
    lab.parts["inventory"].paused = True

    add_crc(lab)

    assert lab.ask(BuildImage(image="crc")).state == "building"


def test_running_jobs_keep_the_old_image_and_new_jobs_wait_for_the_changed_source(lab):
    add_crc(lab, "v1", QUICK)
    running = submit(lab)
    lab.advance(5)

    add_crc(lab, "v2")
    later = submit(lab)
    lab.advance(300)

    assert (lab.job(running).state, lab.why(later).code) == ("running", "image-building")
    assert len(lab.published(events.RegionLockRequested)) == 1
    lab.finish(status(lab).job)
    lab.advance(300)
    assert (lab.job(running).state, lab.job(later).state) == ("running", "pending")

    lab.finish(running)
    lab.advance(5)
    assert lab.job(later).state == "running"
    assert loaded_files(lab) == [event.image.file for event in lab.published(ImageBuilt)]


def test_an_open_allocation_gives_no_further_job_the_outdated_image(lab):
    add_crc(lab, "v1", QUICK)
    array = submit(lab, array="1-3")
    lab.advance(5)
    add_crc(lab, "v2")

    lab.finish(f"{array}.1")

    assert lab.why(f"{array}.3").code == "image-building"


def test_a_pinned_region_keeps_serving_its_image(lab):
    add_crc(lab, "v1", QUICK)
    submit(lab, runtime=1)
    lab.advance(5)
    lab.change_regions("pin", "n1/fpga0")
    add_crc(lab, "v2")
    assert lab.job(submit(lab)).state == "running"


def test_going_back_to_earlier_sources_needs_no_build_while_they_are_cached(lab):
    def run_with(text):
        add_crc(lab, text, QUICK)
        job = submit(lab, runtime=1)
        lab.advance(10)
        assert lab.job(job).state == "succeeded"
        return len(lab.published(ImageBuilt))

    assert [run_with(text) for text in ("v1", "v2", "v1")] == [1, 2, 2]
    assert loaded_files(lab)[0] == loaded_files(lab)[2] != loaded_files(lab)[1]
    first_file = loaded_files(lab)[0]
    assert lab.parts["accelerator"].core.unused_files((first_file,)).digests == ()

    for number in range(UNUSED_RESULTS_KEPT + 1):
        builds = run_with(f"other {number}")
    assert lab.parts["accelerator"].core.unused_files((first_file,)).digests == (first_file,)
    assert run_with("v1") == builds + 1


def test_new_tools_cause_a_new_build_while_the_old_image_still_serves(lab):
    add_crc(lab)
    lab.ask(BuildImage(image="crc"))
    lab.settle()
    lab.finish(status(lab).job)

    lab.change_node("n1", labels={"yosys": "0.40"})
    job = submit(lab)
    lab.advance(1)

    assert lab.job(job).state == "running"
    assert [event.tools["yosys"] for event in lab.published(ImageBuildRequested)] == ["0.23", "0.40"]
    assert "yosys=0.40" in lab.job(status(lab).job).spec.require


def test_a_build_that_waits_for_tools_that_were_replaced_starts_again_with_the_new_ones(lab):
    add_crc(lab)
    blocker = lab.submit(cpus=32)
    job = submit(lab, runtime=1)
    outdated = status(lab).job

    lab.change_node("n1", labels={"yosys": "0.40"})
    lab.finish(blocker)
    lab.finish(status(lab).job)
    lab.advance(5)

    assert (lab.job(outdated).state, lab.job(job).state) == ("cancelled", "succeeded")


def test_without_the_tools_why_says_what_is_missing_and_a_new_node_starts_the_build(cluster):
    cluster.add_node("n1", devices=[fpga()])
    add_crc(cluster, build=QUICK)
    job = submit(cluster, runtime=1)

    assert cluster.why(job).code == "no-build-tools"
    assert "labels that match yosys" in cluster.why(job).message
    with pytest.raises(Refused, match="no node has the tools"):
        cluster.ask(BuildImage(image="crc"))

    cluster.add_node("builder", traits=["yosys"])
    cluster.advance(5)
    assert (cluster.job(job).state, cluster.node_of(status(cluster).job)) == ("succeeded", "builder")


@pytest.mark.parametrize("victim", ["accelerator", "scheduler", "inventory", "worker:n1"])
def test_a_crash_after_any_step_neither_loses_nor_doubles_a_build(lab, victim):
    add_crc(lab, build=QUICK)
    lab.eager = False
    job = submit(lab, runtime=1)
    for _ in range(60):
        for name in lab.parts:
            lab.deliver(name, limit=1)
        lab.restart(victim)
        lab.advance(0.1, settle=False)
    lab.advance(60)

    assert lab.job(job).state == "succeeded"
    assert [event.spec.name for event in lab.published(events.JobSubmitted)] == [None, "image-build-crc"]
    assert len(lab.published(ImageBuilt)) == 1


def test_a_job_can_name_an_image_that_is_not_built(lab):
    job = lab.submit(runtime=1, image=add_crc(lab))
    assert (lab.why(job).code, lab.why(job).nodes) == ("image-building", {"image-not-built": 1})
    with pytest.raises(Refused, match="refab images build crc"):
        lab.change_regions("program", "n1/fpga0", "crc")

    lab.finish(status(lab).job)
    lab.advance(5)

    assert lab.job(job).state == "succeeded"
    assert loaded_files(lab) == [lab.published(ImageBuilt)[0].image.file]


def test_changing_or_removing_the_image_cancels_its_build(lab):
    add_crc(lab, "v1")
    job = submit(lab)
    first = status(lab).job
    add_crc(lab, "v2")
    second = status(lab).job

    with pytest.raises(Forbidden):
        lab.ask(ChangeImage(image="crc", action="remove", user="ann", own_only=True))
    lab.ask(ChangeImage(image="crc", action="remove", user="operator"))
    lab.settle()

    assert (lab.job(first).state, lab.job(second).state) == ("cancelled", "cancelled")
    assert lab.why(job).code == "no-image"
    with pytest.raises(NotFound):
        lab.ask(BuildImage(image="crc"))


def test_a_held_or_refused_build_job_is_explained(lab):
    add_crc(lab)
    lab.submit(cpus=32)
    job = submit(lab)
    lab.change("hold", status(lab).job)
    assert status(lab).state == "held"
    assert lab.why(job).message == "job 3, which builds image crc, is held; `refab why 3` says why"

    lab.ask(SetNamespace(namespace=Namespace(name="default", max_cpus=0.5)))
    add_crc(lab, "v2")
    assert "its job was refused" in status(lab).reason.message


def test_only_images_for_devices_that_exist_are_built_and_one_of_each_type(lab):
    for name, kind in (("a", "elsewhere"), ("b", "emu"), ("c", "emu")):
        lab.add_image_source(name, {"crc32": 1}, type=kind, build=FAILING if name == "b" else QUICK)
    job = submit(lab, runtime=1)
    lab.advance(10)

    assert [event.image.name for event in lab.published(ImageBuildRequested)] == ["b", "c"]
    assert lab.job(job).state == "succeeded"


def test_correcting_the_resources_replaces_a_queued_build_but_not_a_running_one(lab):
    add_crc(lab, cpus=320)
    job = submit(lab)
    assert lab.why(job).message == "image crc is being built by job 2, which is still queued; `refab why 2` says why"

    add_crc(lab, cpus=8)
    add_crc(lab, cpus=16)

    assert (lab.job("2").state, lab.job("3").state, lab.job("3").spec.cpus) == ("cancelled", "running", 8)
    assert lab.why(job).message == "image crc is being built by job 3"


@pytest.mark.parametrize("obstacle", [{"cpus": 2}, {"taints": ["repair"]}])
def test_a_build_takes_the_tool_versions_of_a_node_that_can_run_it(lab, obstacle):
    lab.add_node("a-first-by-name", labels={"yosys": "0.9"}, **obstacle)
    add_crc(lab, build=QUICK, cpus=4)
    job = submit(lab, runtime=1)
    lab.advance(10)

    assert lab.job(job).state == "succeeded"
    assert [event.tools for event in lab.published(ImageBuildRequested)] == [{"yosys": "0.23"}]


def test_a_build_stays_on_a_closed_node_until_it_must_start_again(lab):
    lab.add_node("a", labels={"yosys": "0.9"})
    add_crc(lab)
    lab.ask(BuildImage(image="crc"))
    lab.settle()
    lab.change_node("a", taint=["repair"])
    assert (status(lab).job, lab.node_of("1")) == ("1", "a")

    lab.change_node("a", taint=["broken:no-execute"])
    lab.advance(60)

    assert (lab.job("1").state, lab.node_of(status(lab).job)) == ("cancelled", "n1")


@pytest.mark.parametrize("small_has_sources", [True, False])
def test_the_image_with_enough_instances_for_the_job_is_built(lab, small_has_sources):
    (lab.add_image_source if small_has_sources else lab.add_image)("a-small", {"crc32": 1})
    lab.add_image_source("large", {"crc32": 4}, build=QUICK)
    job = lab.submit(runtime=1, functions={"crc32": 4})
    lab.advance(10)

    assert lab.job(job).state == "succeeded"
    assert [event.image.name for event in lab.published(ImageBuildRequested)] == ["large"]


def test_a_waiting_job_that_names_the_image_gets_the_changed_source(lab):
    add_crc(lab, "v1", QUICK)
    running = submit(lab)
    lab.advance(5)
    job = lab.submit(runtime=1, image=add_crc(lab, "v1", QUICK))

    add_crc(lab, "v2", QUICK)
    lab.finish(running)
    lab.advance(300)

    assert lab.job(job).state == "succeeded"
    assert loaded_files(lab)[:2] == [event.image.file for event in lab.published(ImageBuilt)]
