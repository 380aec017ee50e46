"""The `build` of an image in a cluster file."""

import pytest

from refab_common.errors import BadInput
from refab_common.system.listings import find_sources
from refab_common.units import GIB
from refab_jobfiles.cluster import read_cluster

IMAGE = "images:\n  - name: crc\n    type: sim\n    functions: {crc32: 2}\n    build: {%s}\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "rtl").mkdir()
    for name in ("crc32.v", "rtl/table {1}.hex", "notes.txt"):
        (tmp_path / name).write_text(name)

    def read(text, **options):
        (tmp_path / "cluster.yaml").write_text(text)
        return read_cluster(tmp_path / "cluster.yaml", **options)

    return read


def test_sources_start_at_the_file_and_keep_their_paths(read):
    (image,) = read(
        IMAGE % "command: make top.xclbin, sources: [crc32.v, rtl/], output: top.xclbin, memory: 32G"
    ).images
    assert [name for name, _ in find_sources(image.build)] == ["crc32.v", "rtl", "rtl/table {1}.hex"]
    assert (image.build.command, image.build.memory) == ("make top.xclbin", 32 * GIB)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ("recipe: icarus, sources: [gone.v], top: crc32", "gone.v does not exist"),
        ("recipe: icarus, sources: [crc32.v]", "add `top`"),
        ("recipe: vivado, sources: [crc32.v], top: crc32", "icarus"),
        ("recipe: icarus, sources: [notes.txt], top: crc32", r"\.v"),
        ("recipe: icarus, command: make, sources: [crc32.v], top: crc32", "either a `recipe`"),
        ("command: make, sources: [crc32.v]", "add `output`"),
        ("command: make, sources: [crc32.v], output: ../top.bin", "outside the build's folder"),
        ("command: make, sources: [.], output: notes.txt", "notes.txt is among the sources"),
        ("command: make, sources: ['*.v'], output: top.bin", "wildcards are not expanded"),
        ("command: make, sources: [], output: top.bin", "sources"),
    ],
)
def test_a_mistake_is_refused_with_its_line(read, build, cause):
    with pytest.raises(BadInput, match=rf"cluster\.yaml.*\b5\b.*{cause}"):
        read(IMAGE % build)


def test_a_device_cannot_start_with_an_image_that_has_yet_to_be_built(read):
    nodes = "nodes: [{name: n1, devices: [{name: a, driver: emulated, type: sim, loaded: crc}]}]\n"
    with pytest.raises(BadInput, match="cannot start with an image that has a `build`"):
        read(IMAGE % "recipe: icarus, sources: crc32.v, top: crc32" + nodes)


def test_a_worker_needs_no_sources(read):
    assert read(IMAGE % "recipe: icarus, sources: [gone.v], top: crc32", check_sources=False).images[0].name == "crc"
