import pytest

from refab_common.errors import BadInput
from refab_common.units import GIB

JOB = """
command: ./fit
disk: 2G
input: [data/, {source: a, target: b}]
output: result::out/result
checkpoint: state
checkpoint_signal: usr1
credential: {TOKEN: token.txt}
"""


def test_a_job_file_names_files_as_the_options_do(read):
    spec = read(JOB).nodes[0].job.spec
    assert [str(one) for one in (*spec.inputs, *spec.outputs)] == ["data/::.", "a::b", "result::out/result"]
    assert (spec.disk_bytes, spec.checkpoint_files, spec.checkpoint_signal) == (2 * GIB, ("state",), "SIGUSR1")
    assert spec.credentials == {"TOKEN": "token.txt"}


def test_a_path_that_escapes_is_refused_with_its_line(read):
    with pytest.raises(BadInput, match=r"given:5: .*outside the submitter's folder"):
        read(JOB.replace("out/result", "../result"))
