import pytest

from refab_common.errors import BadInput
from refab_jobfiles.context import ReadContext
from refab_jobfiles.reading import read_with_node_files


@pytest.mark.parametrize(
    ("node", "place"), [("{command: ls, memory: auto}", "flow.yaml:2"), ("{file: job.yaml}", "job.yaml:2")]
)
def test_auto_memory_is_for_a_lone_job_and_a_node_is_told_so(tmp_path, node, place):
    (tmp_path / "job.yaml").write_text("command: ls\nmemory: Auto")
    (tmp_path / "flow.yaml").write_text(f"nodes:\n  fit: {node}")
    context = ReadContext(tmp_path, tmp_path, {})
    assert read_with_node_files(tmp_path / "job.yaml", context).auto_memory
    with pytest.raises(BadInput, match=f"{place}.*auto is for a job or array that is submitted alone"):
        read_with_node_files(tmp_path / "flow.yaml", context)
