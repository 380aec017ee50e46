from pathlib import Path

import pytest

from refab_common.contracts.cluster import ClusterConfig, DeviceConfig, ImageConfig, NodeConfig
from refab_common.errors import BadInput
from refab_common.units import GIB
from refab_jobfiles.cluster import read_cluster
from support.xclbin import PLATFORM, build_xclbin

CLUSTER = """\
nodes:
  - name: 010
    CPUs: 8
    memory: 16G
    labels: {Zone: no, version: 1.10}
    devices:
      - &card {name: fpga0, driver: emulated, type: emu, load_time: 200ms}
      - {<<: *card, Name: fpga1, loaded: mixed, fixed: true}
  - name: n2
images:
  - {name: mixed, type: emu, functions: {gzip: 2, SHA256: 4}}
  - {name: filter, file: filter.xclbin}
"""


@pytest.fixture
def path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    Path("site/filter.xclbin").write_bytes(build_xclbin(["filter:filter_1"]))
    Path("site/cut.xclbin").write_bytes(build_xclbin(["filter:filter_1"])[:500])
    return Path("site/cluster.yaml")


def test_a_cluster_is_read_as_written(path: Path) -> None:
    path.write_text(CLUSTER)
    card = DeviceConfig(name="fpga0", driver="emulated", type="emu", load_time=0.2)
    devices = (card, card.model_copy(update={"name": "fpga1", "loaded": "mixed", "fixed": True}))
    cluster = read_cluster(path)
    assert cluster == ClusterConfig(
        nodes=(
            NodeConfig(name="010", cpus=8, memory="16G", labels={"Zone": "no", "version": "1.10"}, devices=devices),
            NodeConfig(name="n2"),
        ),
        images=(
            ImageConfig(name="mixed", type="emu", functions={"gzip": 2, "SHA256": 4}),
            ImageConfig(name="filter", file=Path.cwd() / "site/filter.xclbin"),
        ),
    )
    assert cluster.nodes[0].memory == 16 * GIB


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("name: n2", "name: 010", 9, "'010' is already used on line 2"),
        ("Name: fpga1, ", "", 7, "devices[1].name: 'fpga0' is already used on line 7"),
        ("name: filter", "name: mixed", 12, "'mixed' is already used on line 11"),
        ("memory: 16G", "cpus: 4", 4, "the key 'cpus' is already on line 3"),
        ("gzip: 2", "gzip: 2, gzip: 1", 11, "the key 'gzip' is already on line 11"),
        ("load_time", "load-time", 7, "did you mean 'load_time'?"),
        ("16G", "16X", 4, "nodes[0].memory: '16X' is not a size"),
        ("name: n2", "cpus: 2", 9, "nodes[1].name: is missing"),
        ("name: n2", "n2", 9, "nodes[1]: must be a mapping"),
        ("gzip: 2", "gzip: 0", 11, "functions.gzip: must be at least 1"),
        ("<<: *card", "<<: card", 8, "only mappings can be merged"),
        ("loaded: mixed", "loaded: mxed", 8, "there is no image 'mxed'; did you mean 'mixed'?"),
        ("loaded: mixed", "loaded: filter", 8, f"fits type '{PLATFORM}', but this device has type 'emu'"),
        ("loaded: mixed, ", "", 8, "a fixed device is never programmed"),
        ("filter.xclbin", "other.xclbin", 12, "site/other.xclbin: no such file"),
        ("filter.xclbin", "cut.xclbin", 12, "truncated: 500 bytes"),
        (", file: filter.xclbin", "", 12, "image filter has no functions"),
    ],
)
def test_errors_name_line_and_cause(path: Path, old: str, new: str, line: int, cause: str) -> None:
    path.write_text(CLUSTER.replace(old, new))
    with pytest.raises(BadInput) as raised:
        read_cluster(path)
    assert str(raised.value).startswith(f"site/cluster.yaml:{line}: ")
    assert cause in str(raised.value)
