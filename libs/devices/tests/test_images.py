import hashlib
import json
import os
import re
import struct
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_devices.images import ImageInfo, describe_image, inspect_image
from support.hardware.xclbin import IMAGE_UUID, PART, PLATFORM, build_xclbin
from support.shared import shared_path

UNITS = ["gzip:gzip_1", "sha256:sha256_1", "gzip:gzip_2"]
MIXED = build_xclbin(UNITS)
ZERO_UUID = "00000000-0000-0000-0000-000000000000"
U250_XML = (
    b'<project><platform vendor="xilinx" boardid="u250" name="gen3x16_xdma_4_1">'
    b'<version major="202210" minor="1"/></platform></project>'
)


@pytest.fixture(scope="module")
def path(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("images") / "image.xclbin"


def inspect(path: Path, data: bytes) -> ImageInfo:
    path.write_bytes(data)
    return inspect_image(path)


def test_real_files_give_their_expected_values() -> None:
    folder = shared_path("data/devices")
    samples = [s for s in json.loads((folder / "expected.json").read_text()) if s["file"].startswith("xclbin/")]
    assert samples
    for sample in samples:
        values = sample["values"]
        assert inspect_image(folder / sample["file"]).model_dump() == {
            "format": "awsxclbin",
            "uuid": values["uuid"],
            "part": values["part"],
            "functions": values["kernels"],
            "type": "aws-f1",
            "interface_uuid": None,
            "platform": values["platform_vbnv"] or None,
            "agfi": values["agfi"],
            "design": None,
            "partial": False,
            "slots": (),
            "virtual_functions": (),
            "virtual_function_driver": None,
            "sha256": sample["sha256"],
            "size": sample["bytes"],
        }


def test_only_compute_units_count_as_functions(path: Path) -> None:
    assert inspect(path, MIXED).model_dump() == {
        "format": "xclbin",
        "uuid": IMAGE_UUID,
        "part": PART,
        "functions": {"gzip": 2, "sha256": 1},
        "type": PLATFORM,
        "interface_uuid": None,
        "platform": PLATFORM,
        "agfi": None,
        "design": None,
        "partial": False,
        "slots": (),
        "virtual_functions": (),
        "virtual_function_driver": None,
        "sha256": hashlib.sha256(MIXED).hexdigest(),
        "size": len(MIXED),
    }


@pytest.mark.parametrize(
    ("data", "field", "value"),
    [
        (build_xclbin(UNITS, with_layout=False), "functions", {"gzip": 2, "sha256": 1}),
        (build_xclbin(["vector_add"]), "functions", {"vector_add": 1}),
        (build_xclbin(UNITS, xml=b""), "part", None),
        (build_xclbin(UNITS, xml=b'<a note="caf\xe9" fpgaDevice="xc7"/>\0\0'), "part", "xc7"),
        (build_xclbin(UNITS, bitstream=None), "format", "xclbin"),
        (build_xclbin(UNITS, bitstream=b"agfi-0123456789abcdef0"), "format", "awsxclbin"),
        (build_xclbin(UNITS, uuid=ZERO_UUID), "uuid", ZERO_UUID),
        (build_xclbin(UNITS, platform=""), "type", None),
        (build_xclbin(UNITS, platform="", xml=U250_XML), "type", PLATFORM),
        (build_xclbin(UNITS, platform="xilinx_u250_gen3", xml=U250_XML), "type", PLATFORM),
        (build_xclbin(UNITS, platform="xilinx:u50:xdma:5.1", xml=U250_XML), "type", "xilinx_u50_xdma_5_1"),
        (MIXED + b"\r\n", "size", len(MIXED) + 2),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_oddities_of_real_files_are_accepted(path: Path, data: bytes, field: str, value: object) -> None:
    assert getattr(inspect(path, data), field) == value


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"hello", "is not an image"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (MIXED[:448] + struct.pack("<I", 2**31) + MIXED[452:], "claims 2147483648 sections"),
        (MIXED[:480] + struct.pack("<Q", 2**63) + MIXED[488:], "does not lie within"),
        (build_xclbin(UNITS, xml=b"<a><b></a>"), "XML metadata is broken"),
        (build_xclbin(UNITS, xml=b'<!DOCTYPE a [<!ENTITY x "xx"><!ENTITY y "&x;&x;">]><a>&y;</a>'), "DOCTYPE"),
        (build_xclbin(UNITS, xml=b"<a>" * 1000), "nested too deeply"),
        (build_xclbin(UNITS, xml=b" " * 9 * MIB), "over 8 MiB"),
        (build_xclbin(UNITS, bitstream=b"agfi-012"), "not an AWS image id"),
        (build_xclbin(["a b:c"]), "'a b' is not a name"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_damage_is_named(path: Path, data: bytes, cause: str) -> None:
    with pytest.raises(BadInput, match=f"^{re.escape(str(path))}: .*{cause}"):
        inspect(path, data)


def test_every_truncation_is_refused(path: Path) -> None:
    for length in range(1, len(MIXED)):
        with pytest.raises(BadInput, match=f"truncated: {length} bytes"):
            inspect(path, MIXED[:length])


@settings(deadline=None, max_examples=400)
@given(st.dictionaries(st.sampled_from(range(len(MIXED))), st.integers(0, 255), min_size=1, max_size=8))
def test_corruption_is_bad_input_or_harmless(path: Path, changes: dict[int, int]) -> None:
    try:
        outcome = inspect(path, bytes(changes.get(at, byte) for at, byte in enumerate(MIXED))).format
    except BadInput as error:
        outcome = str(error).partition(": ")[0]
    assert outcome in ("xclbin", str(path))


def test_what_is_not_a_file_is_refused(tmp_path: Path) -> None:
    os.mkfifo(tmp_path / "pipe")
    for name, cause in (("missing", "no such file"), (".", "is not a file"), ("pipe", "is not a file")):
        with pytest.raises(BadInput, match=cause):
            inspect_image(tmp_path / name)


def test_the_bitstream_is_not_held_in_memory(path: Path) -> None:
    path.write_bytes(build_xclbin(UNITS, bitstream=bytes(32 * MIB)))
    tracemalloc.start()
    try:
        assert inspect_image(path).size > 32 * MIB
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def test_an_image_takes_from_its_file_what_the_operator_left_out(path: Path) -> None:
    path.write_bytes(MIXED)
    assert describe_image(ImageConfig(name="m", type="emu", file=path)) == Image(
        name="m",
        type="emu",
        functions={"gzip": 2, "sha256": 1},
        file=hashlib.sha256(MIXED).hexdigest(),
        format="xclbin",
        uuid=IMAGE_UUID,
        part=PART,
    )
    image = describe_image(ImageConfig(name="m", functions={"pipeline": 1}, file=path))
    assert (image.type, image.functions) == (PLATFORM, {"pipeline": 1})


def test_a_zero_uuid_identifies_nothing(path: Path) -> None:
    path.write_bytes(build_xclbin(UNITS, uuid=ZERO_UUID))
    assert describe_image(ImageConfig(name="m", file=path)).uuid is None


def test_an_image_needs_functions_and_a_type(path: Path) -> None:
    path.write_bytes(build_xclbin(UNITS, platform=""))
    with pytest.raises(BadInput, match=r"has no type, and .*xclbin does not say"):
        describe_image(ImageConfig(name="m", file=path))
    with pytest.raises(BadInput, match="has no functions, and it has no file"):
        describe_image(ImageConfig(name="m", type="emu"))


def test_a_fully_described_file_may_have_any_format_but_not_be_damaged(tmp_path: Path) -> None:
    def describe(name: str, data: bytes) -> Image:
        (tmp_path / name).write_bytes(data)
        return describe_image(ImageConfig(name="m", type="ice40", functions={"blink": 1}, file=tmp_path / name))

    assert describe("top.bin", b"\x7e\xaa\x99\x7e").format == "raw"
    with pytest.raises(BadInput, match="truncated"):
        describe("top.bin", MIXED[:600])
    with pytest.raises(BadInput, match="is not an image"):
        describe("top.xclbin", b"<html>")
