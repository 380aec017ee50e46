"""Formats other than xclbin, the interface and the length of an xclbin, gzip, and manifests."""

import gzip
import hashlib
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refab_common.contracts.cluster import ImageConfig
from refab_common.errors import BadInput
from refab_common.units import MIB
from refab_devices import images
from refab_devices.formats.bit import chip_of, read_header
from refab_devices.images import default_name, describe_image, inspect_image
from support.hardware.image_files import AFU, INTERFACE, build_bit, build_gbs
from support.hardware.xclbin import U55C_INTERFACE, U55C_PLATFORM, build_partition, build_u55c_xclbin, build_xclbin

BIT, GBS = build_bit(), build_gbs()
SIGNED = bytes.fromhex("19fdeab6") + bytes(1020) + GBS


@pytest.fixture
def write(tmp_path):
    def write_file(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write_file


def test_real_bit_files(samples):
    types = []
    for file, values in samples("bit/"):
        with file.open("rb") as opened:
            header = read_header(opened)
            assert {key: getattr(header, key, opened.tell()) for key in values} == values
        info = inspect_image(file)
        assert (info.format, info.part, info.uuid, info.functions) == ("bit", values["part"], None, {})
        types.append(info.type)
    assert types == ["xc3s50a", "xc6slx9", "xc7a35t", "xc7a35t", "xcku040"]


def test_real_gbs_files(samples):
    for file, values in samples("gbs/"):
        info = inspect_image(file)
        assert (info.type, info.uuid, info.design) == (values["interface_uuid"], values["afu_uuid"], values["name"])
        assert info.functions == {values["afu_uuid"]: values["total_contexts"]}


@pytest.mark.parametrize(
    ("parts", "interface"),
    [
        ({"partition": build_partition(U55C_INTERFACE.upper())}, U55C_INTERFACE),
        ({"header_interface": U55C_INTERFACE}, U55C_INTERFACE),
        ({"partition": build_partition(U55C_INTERFACE), "header_interface": "2" * 32}, U55C_INTERFACE),
        ({"partition": build_partition("not a UUID")}, None),
        ({"header_interface": U55C_INTERFACE, "bitstream": b"agfi-0123456789abcdef0"}, None),
        ({}, None),
    ],
)
def test_an_xclbin_names_the_interface_that_it_was_built_for(write, parts, interface):
    assert inspect_image(write("a.xclbin", build_xclbin(["a:b"], **parts))).interface_uuid == interface


def test_an_image_with_a_type_of_its_own_is_matched_by_that_name_alone(write):
    file = write("a.xclbin", build_u55c_xclbin(["a:b"]))

    def interface(type=None):
        return describe_image(ImageConfig(name="a", type=type, file=file)).interface_uuid

    assert (interface(), interface(U55C_PLATFORM), interface("team-a")) == (U55C_INTERFACE, U55C_INTERFACE, None)
    write("a.xclbin.yaml", b"type: team-a")
    assert (interface(), interface("team-a")) == (None, None)


def test_a_device_tree_that_is_cut_short_or_changed_is_bad_input_or_harmless(write):
    tree = build_partition(U55C_INTERFACE)
    for length in range(1, len(tree)):
        with pytest.raises(BadInput, match="the device tree that describes its shell is broken"):
            inspect_image(write("a.xclbin", build_xclbin(["a:b"], partition=tree[:length])))
    for at in range(len(tree)):
        with suppress(BadInput):
            info = inspect_image(
                write("a.xclbin", build_xclbin(["a:b"], partition=tree[:at] + b"\xff" + tree[at + 1 :]))
            )
            assert info.interface_uuid in (U55C_INTERFACE, None)


def test_the_last_section_may_end_after_the_stated_length_but_not_after_the_file(write):
    data = bytearray(build_xclbin(["a:b"], bitstream=b"agfi-0123456789abcdef0"))
    struct.pack_into("<Q", data, 304, len(data) - 2)
    assert inspect_image(write("a.awsxclbin", data)).agfi == "agfi-0123456789abcdef0"
    with pytest.raises(BadInput, match="does not lie within its data"):
        inspect_image(write("a.awsxclbin", data[:-2]))


def test_a_gbs_offers_its_function_by_uuid(write):
    info = inspect_image(write("a.gbs", build_gbs(afu=AFU.upper().replace("-", ""), contexts=2)))
    assert (info.format, info.type, info.uuid, info.functions) == ("gbs", INTERFACE, AFU, {AFU: 2})


@pytest.mark.parametrize(
    ("chip", "spellings"),
    [
        ("xc7a35t", ["7a35tcpg236", "xc7a35ticsg324-1L", "xc7a35", "XC7A35T-CPG236", "xa7a35tcsg324"]),
        ("xc7s15", ["7s15ftgb196", "xc7s15ftgb196-1"]),
        ("xc7z007s", ["7z007sclg225", "xc7z007s"]),
        ("xc6slx45t", ["6slx45tfgg484", "xc6slx45T"]),
        ("xc6slx9", ["6slx9tqg144"]),
        ("xcvu9p", ["xcvu9p-flga2104-2L-e", "xcvu9p"]),
        ("xczu3", ["xczu3eg-sbva484-1-e", "xczu3cg/eg"]),
        (None, ["", "what?"]),
    ],
)
def test_parts_in_files_and_on_jtag_give_one_type(chip, spellings):
    assert {chip_of(part) for part in spellings} == {chip}


def test_a_gzipped_file_is_read_but_known_by_its_stored_bytes(write):
    packed = gzip.compress(build_bit("top;PARTIAL=TRUE;Version=1"))
    info = inspect_image(file := write("my top.bit.gz", packed))
    assert (info.format, info.type, info.design, info.partial) == ("bit", "xc7a35t", "top", True)
    assert (info.sha256, info.size, default_name(file)) == (hashlib.sha256(packed).hexdigest(), len(packed), "my_top")
    assert inspect_image(write("a.gz", gzip.compress(build_xclbin(["a:b"])))).functions == {"a": 1}


def test_a_gzip_bomb_is_cut_short(write, monkeypatch):
    monkeypatch.setattr(images, "LARGEST_IMAGE", 2 * MIB)
    with pytest.raises(BadInput, match="unpacked, it is over the limit of 2 MiB"):
        inspect_image(write("a.bit.gz", gzip.compress(BIT) + gzip.compress(bytes(MIB)) * 1000))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SIGNED, "may rewrite flash"),
        (gzip.compress(SIGNED), "may rewrite flash"),
        (gzip.compress(BIT)[:-3], "damaged gzip file"),
        (gzip.compress(b""), "is empty"),
        (build_gbs(clusters=2), "accelerator-clusters"),
        (build_gbs(interface="x"), "interface-uuid: must be a valid UUID"),
        (GBS[:16] + b"\xff" * 8, "claims 4294967295 bytes"),
        (build_bit(payload=b""), "no configuration data"),
        (b"agfi-12", "not an AWS image id"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_description_does_not_excuse_damage(write, data, cause):
    with pytest.raises(BadInput, match=cause):
        describe_image(ImageConfig(name="a", type="t", functions={"f": 1}, file=write("a.bin", data)))


@pytest.mark.parametrize("data", [BIT, GBS, gzip.compress(BIT)], ids=["bit", "gbs", "gzip"])
def test_every_truncation_is_refused(write, data):
    for length in range(len(data)):
        with pytest.raises(BadInput):
            inspect_image(write("cut", data[:length]))


@settings(deadline=None, max_examples=300)
@given(
    data=st.sampled_from([BIT, GBS, gzip.compress(GBS, mtime=0)]),
    edits=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 3), st.binary(max_size=4)), min_size=1, max_size=4),
)
def test_corruption_is_bad_input_or_harmless(tmp_path_factory, data, edits):
    for at, length, text in edits:
        at %= len(data)
        data = data[:at] + text + data[at + length :]
    file = tmp_path_factory.getbasetemp() / "corrupt"
    file.write_bytes(data)
    try:
        outcome = inspect_image(file).format
    except BadInput as error:
        outcome = str(error).partition(": ")[0]
    assert outcome in ("bit", "gbs", str(file))


def test_a_designers_file_needs_no_functions(write):
    config = ImageConfig(name="top", file=write("top.bit", BIT))
    assert describe_image(config, need_functions=False).functions == {}
    with pytest.raises(BadInput, match=r"has no functions.* in top\.bit\.yaml beside it"):
        describe_image(config)


def test_keys_win_over_the_manifest_and_that_over_the_file(write):
    file = write("a.gbs", GBS)
    write("a.gbs.yml", b"functions: {loopback: 2}")
    image = describe_image(ImageConfig(name="a", file=file))
    assert (image.type, image.functions) == (INTERFACE, {"loopback": 2})
    assert describe_image(ImageConfig(name="a", functions={"echo": 1}, file=file)).functions == {"echo": 1}


@pytest.mark.parametrize("name", ["top.bin", "top.bit"])
def test_a_manifest_admits_any_other_file(write, name):
    file = write(name, b"\xff\x00Part: LFE5U\0\xff")
    with pytest.raises(BadInput, match="is not an image"):
        inspect_image(file)
    write(f"{name}.yaml", b"type: ecp5\nfunctions:\n  blink: 1\n")
    info = inspect_image(file)
    assert (info.format, info.type, info.functions) == ("raw", "ecp5", {"blink": 1})
    write(f"{name}.yaml", b"type: ecp5\nfunction: blink\n")
    with pytest.raises(BadInput, match=r"\.yaml:2: unknown key 'function'; did you mean 'functions'"):
        inspect_image(file)
