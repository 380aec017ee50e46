import pytest

from refab_common.errors import BadInput
from refab_jobfiles.traces.detection import read_workload
from refab_jobfiles.traces.workload import WorkloadJob

FIRST = '{"id": 7, "submit": 0, "runtime": 1.5}'


def test_a_workload_saved_on_windows_is_read(tmp_path):
    path = tmp_path / "jobs.jsonl"
    second = '{"id": "b", "submit": 2.5, "runtime": 0, "estimate": 60, "cpus": 0.5, "function": "gzip"}'
    path.write_bytes(f"{FIRST}\r\n\r\n{second}".encode("utf-16"))

    assert read_workload(path).jobs == [
        WorkloadJob(id="7", submit=0, runtime=1.5, estimate=None, cpus=1, function=None),
        WorkloadJob(id="b", submit=2.5, runtime=0, estimate=60, cpus=0.5, function="gzip"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": "7", "submit": 0, "runtime": 1}', "the id '7' is already used on line 1"),
        ('{"id": 8, "submit": 0', "this is not valid JSON at column 22"),
        ("[1, 2]", "this is not a JSON object"),
        ('{"id": 8, "submit": 0}', "runtime: is missing"),
        ('{"id": 8, "submit": -1, "runtime": 1}', "submit: must be at least 0, not -1"),
        ('{"id": 8, "submit": 0, "runtime": NaN}', "runtime: must be a number, not nan"),
        ('{"id": 8, "submit": 0, "runtime": true}', "runtime: must be a number, not True"),
        ('{"id": 8, "submit": 0, "runtime": 1, "cpus": 0}', "cpus: must be greater than 0"),
        ('{"id": 8, "submit": 0, "runtime": 1, "function": "a b"}', "function: 'a b' is not a name"),
        ('{"id": 8, "submit": 0, "runtime": 1, "fuction": "gzip"}', "fuction: is not a known key"),
        ('{"id": 8, "submit": 0, "runtime": 1, "runtime": 2}', "runtime is given twice"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, message):
    path = tmp_path / "jobs.jsonl"
    path.write_text(f"{FIRST}\n\n{line}\n")

    with pytest.raises(BadInput, match=f"jobs.jsonl:3: {message}"):
        read_workload(path)


def test_a_file_without_jobs_is_refused(tmp_path):
    path = tmp_path / "jobs.jsonl"
    path.write_text("\n")

    with pytest.raises(BadInput, match=r"jobs\.jsonl:1: there are no jobs"):
        read_workload(path)
