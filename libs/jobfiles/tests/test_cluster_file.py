from pathlib import Path

import pytest

from refab_common.contracts.cluster import ClusterConfig, DeviceConfig, ImageConfig, NodeConfig
from refab_common.errors import BadInput
from refab_common.units import GIB
from refab_jobfiles.cluster import read_cluster
from support.hardware.xclbin import PLATFORM, U55C_SHELL, build_u55c_xclbin, build_xclbin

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
        ("driver: emulated", "driver: xrt", 7, "load_time: only the emulated driver takes this key"),
        ("type: emu, load_time", "load_time", 7, "cannot discover the type; add `type`"),
        ("load_time: 200ms", "options: {cable: x}", 7, "has no option 'cable'; it takes none"),
        ("load_time: 200ms", "load_timeout: 0s", 7, "load_timeout: must be greater than 0"),
        ("emulated, type: emu, load_time: 200ms", "xrt, address: 17", 7, "'17' is not a PCI address"),
        ("emulated, type: emu, load_time: 200ms", "opae, regions: 2", 7, "can program 1 region"),
        ("emulated, type: emu, load_time: 200ms", "openfpgaloader", 7, "give `board` or `cable`"),
        ("memory: 16G", "discover: [xtr]", 4, "unknown driver 'xtr'"),
        ("memory: 16G", "address: a,b", 4, "'a,b' is not one host name"),
        ("memory: 16G", "taints: [old:NoSchedule]", 4, "'old:NoSchedule' is not a taint"),
        ("memory: 16G", "gpus: many", 4, "'many' is not a count"),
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


def test_real_devices_gpus_and_manifests(path: Path) -> None:
    Path("site/filter.xclbin.yaml").write_text("functions: {blur: 2}")
    path.write_text("""\
nodes:
  - {name: a, gpus: 2, discover: xrt, devices: [{name: slot, driver: aws, address: 0, loaded: filter}]}
  - {name: b, gpus: [{Model: A100, count: 4}], devices: [{name: x, driver: a-plugin, options: {Any: [1]}}]}
  - {name: c, gpus: []}
images: [{name: filter, file: filter.xclbin}]
""")
    cluster = read_cluster(path)
    assert [[(gpus.model, gpus.count) for gpus in node.gpus] for node in cluster.nodes] == [
        [("emulated", 2)],
        [("A100", 4)],
        [],
    ]
    assert (cluster.nodes[0].discover, cluster.nodes[0].devices[0].address) == (("xrt",), "0")
    assert cluster.nodes[1].devices[0].options == {"Any": ["1"]}
    assert cluster.images[0].functions == {"blur": 2}


def test_an_alveo_card_may_start_with_an_image_whose_platform_is_not_its_shell(tmp_path):
    (tmp_path / "vadd.xclbin").write_bytes(build_u55c_xclbin(["vadd:vadd_1"]))
    device = f"{{name: a, driver: xrt, type: {U55C_SHELL}, loaded: vadd}}"
    (tmp_path / "cluster.yaml").write_text(
        f"nodes: [{{name: n, devices: [{device}]}}]\nimages: [{{name: vadd, file: vadd.xclbin}}]"
    )
    assert read_cluster(tmp_path / "cluster.yaml").nodes[0].devices[0].loaded == "vadd"
