"""The ways to ask for accelerators, and what operators do to them, on live clusters of emulated devices."""

import hashlib
import json
import sys

import pytest

from refab import NotFound, Refused, Workflow
from refab_common.contracts.jobs import JobSpec
from refab_devices.emulated_client import identity_of
from support.cluster import LocalCluster
from support.hardware.xclbin import build_xclbin
from support.waiting import wait_until

# Each test has a device type to itself, so none depends on what another has left loaded.
LAB = """
nodes:
  - name: n1
    cpus: 8
    memory: 16G
    gpus: [{model: NVIDIA A100, count: 2}, {model: Tesla T4}]
    devices:
      - {name: student, driver: emulated, type: student}
      - {name: pair, driver: emulated, type: pair, regions: 2}
      - {name: plain, driver: emulated, type: plain, loaded: stock}
      - {name: manual, driver: emulated, type: manual}
      - {name: picky, driver: emulated, type: picky, reject_images: [cursed]}
      - {name: flaky0, driver: emulated, type: flaky, fail_loads: 2}
      - {name: flaky1, driver: emulated, type: flaky}
images:
  - {name: zip, type: pair, functions: {gzip: 1}}
  - {name: hash, type: pair, functions: {sha256: 2}}
  - {name: stock, type: plain, functions: {copy: 1}}
  - {name: left, type: manual, functions: {blur: 1}}
  - {name: right, type: manual, functions: {sharpen: 1}}
  - {name: cursed, type: picky, functions: {fft: 1}}
  - {name: sound, type: picky, functions: {fir: 1}}
  - {name: sorter, type: flaky, functions: {sort: 1}}
"""
ONE_CARD = """
nodes: [{name: n1, cpus: 4, devices: [{name: fpga0, driver: emulated, type: student}]}]
images: [{name: hash, type: student, functions: {sha256: 1}}]
"""
CALL = """
import json, os, sys
from refab_devices.emulated_client import call
for slot in json.loads(os.environ["REFAB_DEVICES"]):
    if slot["function"] != "gzip":
        print(call(slot["address"], sys.argv[1].encode()).decode())
    else:
        print(__import__("gzip").decompress(call(slot["address"], sys.argv[1].encode())).decode())
"""
IDENTIFY = [sys.executable, "-c", CALL, "?"]
USE = [sys.executable, "-c", CALL, "text"]
HASHED = hashlib.sha256(b"text").hexdigest()


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("lab"), LAB, {"REFAB_LOAD_AHEAD": "false"}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def place_first(tmp_path_factory):
    settings = {"REFAB_FLOW": "place-first", "REFAB_OWN_IMAGE_EXPIRY": "200ms", "REFAB_FILE_SWEEP_INTERVAL": "1500ms"}
    with LocalCluster(tmp_path_factory.mktemp("place-first"), ONE_CARD, settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("strict"), ONE_CARD, {"REFAB_OWN_IMAGES": "false"}) as cluster:
        yield cluster


def design(folder, bitstream):
    """A student's file, and its digest. Every one has the name and the kernel `vadd`."""
    content = build_xclbin(["vadd:vadd_1"], platform="student", bitstream=bitstream)
    (folder := folder / bitstream.decode()).mkdir()
    (folder / "vadd.xclbin").write_bytes(content)
    return folder / "vadd.xclbin", hashlib.sha256(content).hexdigest()


def output(cluster, job):
    assert cluster.client.wait(job, timeout=60).jobs["succeeded"] == 1, cluster.client.why(job)
    return cluster.client.logs(job).decode().split()


def regions(cluster, device):
    return next(found.regions for found in cluster.client.devices() if found.name == device)


def region(cluster, device):
    return regions(cluster, device)[0]


def await_reason(cluster, job, words):
    wait_until(lambda: words in cluster.client.why(job).message, f"job {job} to wait with {words!r}")
    assert cluster.client.job(job).state == "pending"


def story(cluster, job, *types):
    return list(dict.fromkeys(event["type"] for event in cluster.client.events(job=job, types=types)))


def test_own_files_of_one_name_stay_apart_and_serve_no_function(lab, tmp_path):
    designs = [design(tmp_path, b"first"), design(tmp_path, b"second")]
    by_function = lab.client.submit(["true"], function="vadd").id

    jobs = [(lab.client.submit(IDENTIFY, image=file).id, digest) for file, digest in designs * 2]

    for job, digest in jobs:
        assert output(lab, job) == [identity_of("vadd", "student", {"vadd": 1}, digest)]
    assert {image["file"] for image in lab.json("images", "list") if image["owner"]} == {own for _, own in designs}
    assert (region(lab, "student").image, region(lab, "student").functions) == ("vadd", {})
    await_reason(lab, by_function, "no image offers the function vadd")
    with pytest.raises(NotFound, match="the catalogue has no image 'vadd'"):
        lab.client.submit(["true"], image="vadd")


def test_an_own_file_is_kept_while_a_job_needs_it_and_then_expires(place_first, tmp_path):
    (needed, kept), (used, gone) = design(tmp_path, b"needed"), design(tmp_path, b"used")
    client, store = place_first.client, place_first.home / "data/gateway/files"
    held = client.submit(IDENTIFY, image=needed, hold=True).id
    output(place_first, client.submit(["true"], image=used).id)

    wait_until(lambda: [image.file for image in client.images() if image.owner] == [kept], "the image to expire")
    wait_until(lambda: [path.name for path in store.glob("u*/*")] == [kept], f"only {gone} to be removed")
    client.release(held)

    assert output(place_first, held) == [identity_of("vadd", "student", {"vadd": 1}, kept)]
    wait_until(lambda: not list(store.glob("u*/*")), "the other file to be removed")
    assert [image.name for image in client.images()] == ["hash"]


def test_an_operator_can_forbid_own_files_and_the_catalogue_still_serves(strict, tmp_path):
    refused = strict.refab("run", "--image", design(tmp_path, b"mine")[0], "--", "true", check=False)

    assert refused.returncode == 1
    assert "does not take users' own image files" in refused.stderr
    assert not list(strict.home.glob("data/gateway/files/u*/*"))
    assert strict.refab("run", "--image", "hash", "--", *IDENTIFY).stdout.startswith("hash@")


def test_a_cluster_without_own_images_refuses_at_submit(strict):
    client, flow = strict.client, Workflow("design")
    flow.add("run", "true", parents=flow.add("build", "printf fresh > top.bin"), image="./top.bin")
    for submit in (
        lambda: client.submit_workflow(flow),
        lambda: client.submit("true", after=client.submit("true").id, image="./top.bin"),
        lambda: client.submit_spec(JobSpec(command=("true",), folder="/", image_path="top.bin")),
    ):
        with pytest.raises(Refused, match="does not take users' own image files"):
            submit()


def test_several_functions_come_together_or_not_at_all(lab):
    too_many = lab.client.submit(USE, function={"gzip": 2, "sha256": 1}).id

    done = lab.refab("run", "--function", "gzip", "--function", "sha256:2", "--", *USE)

    assert done.stdout.split() == ["text", HASHED, HASHED]
    assert (lab.client.job(too_many).state, lab.client.job(too_many).attempts) == ("pending", ())
    lab.client.cancel(too_many)


def test_a_device_type_is_given_as_it_is_to_one_job_at_a_time(lab, tmp_path):
    holder = lab.client.submit("until [ -e go ]; do sleep 0.05; done", device_type="plain", folder=tmp_path).id
    lab.await_state(holder, "running")
    second = lab.client.submit(IDENTIFY, device_type="plain").id

    assert (region(lab, "plain").state, lab.client.job(second).state) == ("held", "pending")
    (tmp_path / "go").touch()
    assert output(lab, second) == [identity_of("stock", "plain", {"copy": 1}, None)]
    assert lab.client.job(second).attempts[0].started_at >= lab.client.job(holder).attempts[0].ended_at


def test_operators_program_pin_and_drain_a_region(lab):
    assert lab.json("devices", "program", "n1/manual", "left")["regions"] == [
        {"node": "n1", "device": "manual", "index": 0}
    ]
    wait_until(lambda: (region(lab, "manual").image, region(lab, "manual").state) == ("left", "ready"), "the load")
    lab.refab("devices", "pin", "n1/manual/0")
    other = lab.client.submit(USE, function="sharpen").id
    await_reason(lab, other, "pinned")
    assert output(lab, lab.client.submit(USE, function="blur").id) == ["text"]
    assert "left (pinned)" in lab.refab("devices").stdout

    lab.refab("devices", "drain", "n1/manual")
    lab.refab("devices", "unpin", "n1/manual")
    wait_until(lambda: not region(lab, "manual").pinned, "the pin to go")
    await_reason(lab, other, "drained")
    assert (region(lab, "manual").image, region(lab, "manual").state) == ("left", "drained")

    lab.refab("devices", "resume", "n1/manual")
    assert output(lab, other) == ["text"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("devices pin n1/absent", "there is no device n1/absent"),
        ("devices program n1/manual stock", "stock fits plain"),
        ("images resume absent", "there is no image absent"),
        ("run --image lfet -- true", "did you mean 'left'?"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(lab, words, message):
    refused = lab.refab(*words.split(), check=False)

    assert (refused.returncode, refused.stdout) == (1, "")
    assert message in refused.stderr


def test_a_region_that_fails_what_another_loads_is_quarantined_until_resumed(lab):
    assert output(lab, lab.client.submit(USE, function="sort").id) == ["text"]

    wait_until(lambda: region(lab, "flaky0").state == "quarantined", "the quarantine")
    assert "sorter fails there, but loads on n1/flaky1/0" in lab.refab("devices").stdout

    lab.refab("devices", "drain", "n1/flaky1")
    wait_until(lambda: region(lab, "flaky1").state == "drained", "the drain")
    job = lab.client.submit(["printenv", "REFAB_DEVICES"], function="sort").id
    await_reason(lab, job, "quarantined")
    lab.refab("devices", "resume", "n1/flaky0")
    assert json.loads("".join(output(lab, job)))[0]["device"] == "flaky0"


def test_an_image_that_fails_where_others_load_is_quarantined_until_resumed(lab):
    job = lab.client.submit(USE, function="fft").id
    wait_until(lambda: list(lab.client.events(job=job, types="reprogram-failed"))[1:], "a load and its retry to fail")
    assert output(lab, lab.client.submit(USE, function="fir").id) == ["text"]

    await_reason(lab, job, "the image cursed is quarantined")
    assert region(lab, "picky").state != "quarantined"
    assert "`refab images resume cursed`" in lab.refab("run", "--image", "cursed", "--", "true", check=False).stderr

    lab.client.cancel(job)
    lab.refab("images", "resume", "cursed")
    assert [image.name for image in lab.client.images() if image.quarantined] == []


def test_by_default_a_load_comes_before_the_allocation_and_with_place_first_after(lab, place_first):
    lab.refab("devices", "program", "n1/pair", "zip")
    wait_until(lambda: {(one.image, one.state) for one in regions(lab, "pair")} == {("zip", "ready")}, "both loads")
    turns = {}
    for flow, cluster in {"rebuild": lab, "place-first": place_first}.items():
        job = cluster.client.submit(USE, function="sha256").id
        assert output(cluster, job) == [HASHED]
        # The worker's word of the load: a job that has its place does not wait for the accelerator's.
        turns[flow] = story(cluster, job, "allocation-granted", "region-read-back", "job-started")

    assert turns == {
        "rebuild": ["region-read-back", "allocation-granted", "job-started"],
        "place-first": ["allocation-granted", "region-read-back", "job-started"],
    }


def test_gpus_are_given_by_model_whole_or_shared(lab, tmp_path):
    script = "echo $CUDA_VISIBLE_DEVICES; until [ -e go ]; do sleep 0.05; done"
    asks = [(2, "a100"), (0.5, "T4"), (0.5, "h100|t4")]
    jobs = [lab.client.submit(script, gpus=gpus, gpu_model=model, folder=tmp_path).id for gpus, model in asks]
    for job in jobs:
        lab.await_state(job, "running")
    (tmp_path / "go").touch()

    assert [output(lab, job) for job in jobs] == [["0,1"], ["2"], ["2"]]
