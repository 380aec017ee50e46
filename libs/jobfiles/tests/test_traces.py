import gzip
import json

import pytest

from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_jobfiles.traces.detection import read_simulated_cluster, read_workload
from support.shared import shared_path

PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,creation_time,deletion_time,scheduled_time
share,6000,12288,1,460,T4|P100|T4,LS,10,100,30
whole,12000,0,2,1000,,BE,20,25,
plain,500,64,0,0,,BE,20,20,20
"""
NODES = "sn,cpu_milli,memory_mib,gpu,model\nbig,64000,262144,2,P100\nbare,1500,1024,0,\n"


def swf(id, submit=0, runtime=50, allocated=2, requested=2, limit=100, status=1, user=3):
    return f"{id} {submit} 9 {runtime} {allocated} -1 -1 {requested} {limit} -1 {status} {user} 1 -1 -1 -1 -1 -1\n"


def event(kind, second, **data):
    time = f"1970-01-01T00:00:{second:02}Z"
    if kind != "job-submitted":
        data = {"attempt": 1, "ticket": 1, "node": "n1", "at": time} | data
    return json.dumps({"specversion": "1.0", "type": kind, "time": time, "data": data}) + "\n"


def submitted(job, second, jobs=1, **spec):
    spec |= {"command": ["true"], "folder": "/"}
    return event("job-submitted", second, job=job, jobs=jobs, owner="ada", shape="s", spec=spec)


def ran(job, start, end, outcome="exited", ticket=1):
    started = event("job-started", start, job=job, ticket=ticket)
    return started + event("job-exited", end, job=job, ticket=ticket, outcome=outcome)


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "trace").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_only_the_comments_of_an_swf_log_may_be_in_another_encoding(saved):
    log = f"; Acknowledge: J\xe9r\xf4me\n{swf(1)}".encode("latin-1")
    assert len(read_workload(saved(log)).jobs) == 1
    with pytest.raises(BadInput, match=":3: this is not UTF-8"):
        read_workload(saved(log + b"\xe9"))


def test_a_log_is_filtered_by_the_published_method(saved):
    kept = swf(1, submit=7, allocated=4) + swf(2, runtime=130, requested=-1, allocated=3, user=9, status=5)
    flawed = [{"allocated": 9}, {"requested": 9}, {"allocated": -1, "requested": 0}, {"runtime": 0}, {"limit": -1}]
    workload = read_workload(
        saved("; MaxNodes: 2\n; MaxProcs: 8\n" + kept + "".join(swf(at, **flaw) for at, flaw in enumerate(flawed, 3)))
    )

    assert [(job.id, job.submit, job.runtime, job.time_limit, job.cpus, job.owner) for job in workload.jobs] == [
        ("1", 7, 50, 100, 2, "user3"),
        ("2", 0, 100, 100, 3, "user9"),
    ]
    assert workload.skipped == {
        "more processors than the machine": 2,
        "no processors": 1,
        "no run time": 1,
        "no requested time": 1,
    }
    assert [node.cpus for node in read_simulated_cluster(None, workload).nodes] == [8]


def test_a_gzipped_log_without_requested_times_keeps_its_jobs(saved):
    workload = read_workload(saved(gzip.compress(f"; MaxNodes: 4\n{swf(1, limit=-1)}".encode())))

    assert (workload.processors, [(job.runtime, job.time_limit) for job in workload.jobs]) == (4, [(50, None)])


def test_a_suspended_job_counts_once(saved):
    log = swf(1, runtime=30) + swf(1, runtime=10, status=2) + swf(1, runtime=20, status=3) + swf(2, status=3)

    assert [(job.id, job.runtime) for job in read_workload(saved(log)).jobs] == [("1", 30), ("2", 50)]


def test_a_log_without_a_size_needs_a_cluster(saved):
    with pytest.raises(BadInput, match="give --cluster"):
        read_simulated_cluster(None, read_workload(saved(swf(1))))


@pytest.mark.parametrize(
    "text",
    [
        PODS,
        "Pods of May\n\n" + PODS.replace(",", ";").replace("cpu_milli", "CPU milli").replace("\n", "\r\n") + ";;;\r\n",
        PODS.replace("12000", "1.2000E+04").replace("460", "460.0"),
    ],
)
def test_pods_have_shares_and_models(saved, text):
    jobs = read_workload(saved(text)).jobs

    assert [(job.id, job.cpus, job.memory, job.gpus, job.gpu_model, job.submit, job.runtime) for job in jobs] == [
        ("share", 6, 12288 * MIB, 0.46, "P100|T4", 10, 70),
        ("whole", 12, 0, 2, None, 20, 5),
        ("plain", 0.5, 64 * MIB, 0, None, 20, 0),
    ]


def test_nodes_have_their_gpus(saved):
    big, bare = read_simulated_cluster(saved(NODES), None).nodes

    assert (big.name, big.cpus, big.memory) == ("big", 64, 262144 * MIB)
    assert [(group.model, group.count) for group in big.gpus] == [("P100", 2)]
    assert (bare.cpus, sum(group.count for group in bare.gpus)) == (1.5, 0)


def test_an_export_gives_the_jobs_that_finished(saved):
    array = submitted("1", 1, jobs=3, array="1-3", cpus=2) + ran("1.2", 2, 5) + ran("1.1", 2, 3)
    rerun = submitted("2", 2, functions={"gzip": 2}) + ran("2", 3, 4, "lost") + ran("2", 6, 10, ticket=2)
    gang = submitted("3", 3, jobs=2, gang=2) + ran("3.0", 4, 9) + ran("3.1", 4, 6)
    others = submitted("4", 4, device_type="emu") + ran("4", 5, 6) + ran("0", 1, 2) + event("node-leaving", 9)
    workload = read_workload(saved(array + rerun + gang + others))

    assert [(job.id, job.submit, job.runtime, job.cpus, job.gang) for job in workload.jobs] == [
        ("1.1", 1, 1, 2, None),
        ("1.2", 1, 3, 2, None),
        ("2", 2, 4, 1, None),
        ("3", 3, 5, 1, 2),
    ]
    assert (workload.jobs[2].function, workload.jobs[2].instances, workload.jobs[2].owner) == ("gzip", 2, "ada")
    assert workload.skipped == {"no finished run": 1, "a whole region or several functions": 1, "no submission": 1}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (swf(1) + swf(2)[:20], ":2: an SWF job has 18 numbers"),
        (swf(1) + swf(2, runtime="nan"), ":2: field 4 must be a number, not 'nan'"),
        (swf(1) + swf(1), ":2: the id '1' is already used on line 1"),
        ("; MaxProcs: many\n" + swf(1), ":1: MaxProcs must be a whole number"),
        (swf(1, runtime=0), ":1: there are no jobs to simulate, only 1 with no run time"),
        (gzip.compress(swf(1).encode(), mtime=0)[:-9], ": is gzipped, but damaged"),
        (PODS.replace("12000", "12.000"), ":3: cpu_milli must be a whole number"),
        (PODS.replace("12000", "1.2E+04"), ":3: cpu_milli must be a whole number"),
        (PODS.replace("12000", '"12\n000"'), ":4: cpu_milli must be a whole number"),
        (PODS.replace("460", "1460"), ":2: gpu_milli must be a whole number from 0 to 1000"),
        (PODS.replace("10,100,30", "10,20,30"), ":2: the pod is deleted at 20, before it starts"),
        (PODS.replace("num_gpu,", ""), ":1: the column num_gpu is missing"),
        (PODS.replace("plain", "Total"), ":4: this row is a total"),
        (PODS[:-10], ":4: this row has 7 cells"),
        (NODES, ":1: this is a list of nodes"),
        (submitted("1", 1) + ran("1", 2, 3)[:-9], ":3: this event is broken"),
        (submitted("1", 1) + submitted("1", 2), ":2: job 1 is submitted twice"),
        ("nodes: []", ":1: this is not JSON Lines, an SWF log"),
    ],
    ids=lambda value: value if value[:1] == ":" else "",
)
def test_a_bad_trace_is_refused_by_its_line(saved, content, complaint):
    with pytest.raises(BadInput, match=f"trace{complaint}"):
        read_workload(saved(content))


def test_the_real_log_leaves_the_published_number_of_jobs():
    workload = read_workload(shared_path("data/traces/swf/KTH-SP2-1996.swf"))

    assert (len(workload.jobs), workload.processors) == (28_481, 100)


def test_the_real_lists_have_the_published_sizes():
    folder = shared_path("data/traces/alibaba-gpu-2023")
    workload = read_workload(folder / "openb_pod_list_gpuspec33.csv")
    nodes = read_simulated_cluster(folder / "openb_node_list_gpu_node.csv", workload).nodes

    assert (len(nodes), sum(node.gpus[0].count for node in nodes), len(workload.jobs)) == (1213, 6212, 8152)
    assert round(100 * sum(job.gpus for job in workload.jobs) / 6212, 1) == 98.0
