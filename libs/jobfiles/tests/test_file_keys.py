import pytest

from refab_common.errors import BadInput
from refab_common.units import GIB
from refab_jobfiles.yaml_job import read_job

JOB = """
command: ./fit
disk: 2G
input: [data/, {source: a, target: b}]
output: result::out/result
checkpoint: state
checkpoint_signal: usr1
credential: {TOKEN: token.txt}
"""


def test_a_job_file_names_files_as_the_options_do(tmp_path):
    (path := tmp_path / "job.yaml").write_text(JOB)
    spec = read_job(path, tmp_path).spec
    assert [str(one) for one in (*spec.inputs, *spec.outputs)] == ["data/::.", "a::b", "result::out/result"]
    assert (spec.disk_bytes, spec.checkpoint_files, spec.checkpoint_signal) == (2 * GIB, ("state",), "SIGUSR1")
    assert spec.credentials == {"TOKEN": "token.txt"}


def test_a_path_that_escapes_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "job.yaml").write_text(JOB.replace("out/result", "../result"))
    with pytest.raises(BadInput, match=r"job.yaml\D+5\b.*outside the submitter's folder"):
        read_job(path, tmp_path)
