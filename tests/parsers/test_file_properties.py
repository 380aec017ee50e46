"""Whatever a file holds, its reader gives a value that can be sent on, or an error that names the file."""

import gzip
import json
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refab_common.contracts.cluster import ClusterConfig
from refab_common.contracts.policy import Policy
from refab_common.contracts.workflows import Node
from refab_common.errors import BadInput
from refab_devices.images import inspect_image
from refab_jobfiles.context import ReadContext
from refab_jobfiles.reading import read_with_node_files
from refab_jobfiles.traces.detection import read_simulated_cluster, read_workload
from refab_jobfiles.traces.workload import Workload
from refab_replay.files import read_lines, sealed
from refab_scheduler.adapters.policy_loader import find_policy
from support.hardware.image_files import build_bit, build_gbs
from support.hardware.xclbin import build_xclbin
from support.in_memory.recording import RecordedCluster
from support.input_files import sample_files as samples
from support.input_files.mutations import damaged, mutated, with_other_values

FILE = Path("given")
YAML = [
    "&a x",
    "*a",
    "*plain",
    "<<",
    "!!binary",
    "? ",
    "- ",
    ">",
    "---",
    '"\\0"',
    '"\\ud800"',
    '"\\U99999999"',
    "given",
]
CONDOR = ["$(", "$(x)", "$(Process)", "$$(x)", "$EVAL(1/0)", "$INT(x,%c)", "$RANDOM_INTEGER(1,0)", "$Fq(x)", "given"]
CONDOR += ["pow(9,999)", "round(1,-9)", "{1}", "undefined", "1e308*9", "https://x/y", "../x", "/x", "ALL_NODES", "@="]
IMAGES = [build_xclbin(["a:b"]), build_xclbin(["a:b"], with_layout=False), build_gbs(), build_bit()]
IMAGES += [
    build_xclbin(["a:b"], bitstream=b"agfi-" + b"0" * 17),
    b"agfi-" + b"0" * 17,
    gzip.compress(build_bit(), mtime=0),
]


@pytest.fixture(scope="module", autouse=True)
def _in_a_folder_with_the_other_files(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("files")):
        Path("sub").mkdir()
        for name, text in samples.BESIDE.items():
            Path(name).write_text(text)
        Path("top.xclbin").write_bytes(IMAGES[0])
        yield


@pytest.fixture(scope="module")
def events():
    cluster = RecordedCluster()
    cluster.add_node("n1")
    cluster.submit(runtime=2, array="0-1", time_limit=60, require="!spot")
    cluster.advance(10)
    return [event for event in cluster.stream if event["type"] in ("job-submitted", "job-started", "job-exited")]


@contextmanager
def reading(content):
    FILE.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        yield
    except BadInput as error:
        message = str(error)
    else:
        return
    assert message.startswith((f"{FILE}:", *samples.BESIDE)), message


def read_job_file():
    # As a node's, since only that may never run a command.
    return read_with_node_files(FILE, ReadContext(Path.cwd(), Path.cwd(), {"HOME": "/h"}, node={}))


def as_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("read", "texts"),
    [
        (read_job_file, [samples.JOBS[1], *samples.WORKFLOWS, *samples.SUBMIT_FILES, *samples.DAGS]),
        (
            lambda: read_with_node_files(FILE, ReadContext(Path.cwd(), Path.cwd(), {})),
            [samples.JOBS[0], *samples.BATCH_SCRIPTS],
        ),
        (lambda: read_simulated_cluster(FILE, Workload([])), [*samples.CLUSTERS, *samples.NODE_LISTS]),
        (lambda: find_policy(str(FILE)), samples.POLICIES),
        (lambda: read_workload(FILE), [*samples.TRACES, as_lines(samples.WORKLOAD)]),
    ],
)
def test_the_samples_are_valid(read, texts):
    for text in texts:
        FILE.write_text(text)
        assert read()


@pytest.mark.parametrize(
    "texts",
    [
        pytest.param(mutated(samples.JOBS, YAML), id="yaml-job"),
        pytest.param(mutated(samples.WORKFLOWS, YAML), id="yaml-workflow"),
        pytest.param(mutated(samples.SUBMIT_FILES, CONDOR), id="submit"),
        pytest.param(mutated(samples.DAGS, CONDOR), id="dag"),
        pytest.param(mutated(samples.BATCH_SCRIPTS, ["%j", "--mem", "--gpus", "-w", "gpu:"]), id="sbatch"),
        pytest.param(st.binary(max_size=20) | damaged([gzip.compress(b"command: x", mtime=0)]), id="bytes"),
    ],
)
@given(data=st.data())
def test_job_files(texts, data):
    with reading(data.draw(texts)):
        for node in read_job_file().nodes:
            assert Node.model_validate_json(node.model_dump_json(exclude_defaults=True)) == node


@given(mutated(samples.CLUSTERS, YAML) | mutated(samples.NODE_LISTS))
def test_cluster_files(text):
    with reading(text):
        cluster = read_simulated_cluster(FILE, Workload([]))
        assert isinstance(cluster, ClusterConfig)
        assert len(json.loads(cluster.model_dump_json())["nodes"]) == len({node.name for node in cluster.nodes})


@given(mutated(samples.POLICIES, YAML))
def test_policy_files(text):
    with reading(text):
        policy = find_policy(str(FILE))
        assert Policy.model_validate_json(policy.model_dump_json()) == policy


def check_workload(text):
    with reading(text):
        jobs = read_workload(FILE).jobs
        assert len({job.id for job in jobs}) == len(jobs) > 0
        assert all(0 <= job.runtime < float("inf") and abs(job.submit) < float("inf") for job in jobs)


@pytest.mark.parametrize("sample", samples.TRACES, ids=["swf", "alibaba"])
@given(data=st.data())
def test_traces(sample, data):
    check_workload(data.draw(mutated([sample], [";", "total"])))


@given(with_other_values(samples.WORKLOAD).map(as_lines) | mutated([as_lines(samples.WORKLOAD)]))
def test_json_lines_workloads(text):
    check_workload(text)


@given(data=st.data())
def test_exports_as_workloads(events, data):
    check_workload(as_lines(data.draw(with_other_values(events))))


@given(data=st.data())
def test_an_export_reads_back_as_it_was_written_or_is_refused(events, data):
    whole = b"".join(sealed(events))
    FILE.write_bytes(whole)
    assert [line.event for line in read_lines(FILE)] == events

    with reading(data.draw(damaged([whole]) | mutated([whole.decode()]))):
        assert [line.event["data"] for line in list(read_lines(FILE))] == [event["data"] for event in events]


@given(data=st.data())
def test_exports_without_seals(events, data):
    with reading(as_lines(data.draw(with_other_values(events)))):
        assert len(list(read_lines(FILE, whole=False))) == len(events)


@given(damaged(IMAGES))
def test_images(content):
    with reading(content):
        assert json.loads(inspect_image(FILE).model_dump_json())["size"] == len(content)
