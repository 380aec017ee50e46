"""Each recipe's image computes what its sources say, and each recipe explains what is wrong with bad sources."""

import base64
import random
import re
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest

from refab_common.contracts.matching import Selector
from refab_common.errors import BadInput
from refab_devices.emulated_client import DesignError, call
from refab_devices.hdl.recipes import RECIPE_NAMES, built_in_recipe
from refab_devices.hdl.tools import tool_labels

EXAMPLES = Path(__file__).parents[2] / "examples" / "hdl"
DESIGNS = Path(__file__).with_name("designs")
CRC32 = (EXAMPLES / "crc32.v").read_text()
REFERENCES = {"crc32": lambda data: zlib.crc32(data).to_bytes(4, "big"), "base64": base64.b64encode}
TABLE = random.Random(3).randbytes(256)
MEMORIES = {
    "-it's a; design.sv": (DESIGNS / "memories.sv").read_text(),
    "my headers/table.svh": '`define TABLE_FILE "data/the table.hex"\n',
    "data/the table.hex": TABLE.hex("\n") + "\n",
}

each_recipe = pytest.mark.parametrize("recipe", RECIPE_NAMES)


def build_example(build, recipe, top):
    return build(recipe, top, {f"{top}.v": (EXAMPLES / f"{top}.v").read_text()})


@pytest.mark.parametrize(
    ("recipe", "top"), [("icarus", "crc32"), ("icarus", "base64"), ("verilator", "base64"), ("ice40", "crc32")]
)
def test_the_examples_agree_with_python(build, load, recipe, top):
    driver, _ = load(build_example(build, recipe, top))
    for data in (b"\0", b"\xff\xff", b"abc", bytes(range(256)), random.Random(1).randbytes(2000)):
        assert call(driver.address(0, "f"), data) == REFERENCES[top](data)


def test_input_and_output_may_be_much_larger_than_a_sockets_buffer(build, load):
    driver, _ = load(build_example(build, "verilator", "base64"))
    data = random.Random(2).randbytes(1_000_000)
    assert call(driver.address(0, "f"), data) == base64.b64encode(data)


def test_the_ice40_image_is_a_whole_bitstream_of_the_smaller_chip(build):
    bitstream = build_example(build, "ice40", "crc32").read_bytes()
    assert (bitstream[4:8].hex(), len(bitstream)) == ("7eaa997e", 32220)


@each_recipe
def test_a_design_with_memories_includes_other_ports_and_odd_file_names(build, load, recipe):
    driver, _ = load(build(recipe, "memories", MEMORIES))
    data = random.Random(4).randbytes(2600)

    def earlier(position, distance):
        return data[position - distance] if position >= distance else 0

    assert call(driver.address(0, "f"), data) == bytes(
        TABLE[byte] ^ earlier(n, 255) ^ earlier(n, 511) ^ earlier(n, 1023) & 15 ^ earlier(n, 2047) & 3
        for n, byte in enumerate(data)
    )


@pytest.mark.parametrize("recipe", ["icarus", "verilator"])
def test_a_missing_memory_file_is_an_error_that_names_it(build, load, tmp_path, recipe):
    image = shutil.copy(build(recipe, "memories", MEMORIES), tmp_path / "image")
    subprocess.run(["tar", "--delete", "-f", image, "data/the table.hex"], check=True)
    driver, _ = load(image)
    with pytest.raises(DesignError, match=r"(?s)add the file to the sources.*data/the table\.hex"):
        call(driver.address(0, "f"), b"abc")


def test_a_design_too_large_for_the_smaller_chip_runs_on_the_larger(build, load):
    """Its 12 KiB memory needs 24 block RAMs. Its handshake signals are wires from one pin to another."""
    file = build("ice40", "large_memory", {"large_memory.v": (DESIGNS / "large_memory.v").read_text()})
    assert file.stat().st_size == 135100
    driver, _ = load(file)
    assert call(driver.address(0, "f"), b"abcdef") == b"\0\0abcd"


def test_ports_may_be_named_as_in_the_axi_specification(build, load):
    source = re.sub(r"[sm]_axis_\w+", lambda port: port[0].upper(), CRC32).replace("clk", "S_AXIS_ACLK")
    source = source.replace("if (rst)", "if (!aresetn)").replace("rst", "aresetn")
    driver, _ = load(build("icarus", "crc32", {"crc32.v": source}))
    assert call(driver.address(0, "f"), b"abc") == REFERENCES["crc32"](b"abc")


@each_recipe
def test_a_syntax_error_names_the_users_file_and_line(build_error, recipe):
    broken = CRC32.replace("reg [2:0] bytes_to_send;", "reg [2:0] = bytes_to_send;")
    line = CRC32[: CRC32.index("reg [2:0]")].count("\n") + 1
    assert f"rtl/crc32.v:{line}:" in build_error(recipe, "crc32", {"rtl/crc32.v": broken})


@each_recipe
def test_a_missing_top_module_is_named(build_error, recipe):
    assert "crc33" in build_error(recipe, "crc33", {"crc32.v": CRC32})


@each_recipe
def test_missing_and_wrong_ports_are_named(build_error, recipe):
    wrong = CRC32.replace("rst", "reset").replace("[7:0] s_axis_tdata", "[31:0] s_axis_tdata")
    wrong = wrong.replace("input  wire       m_axis_tready", "output wire m_axis_tready")
    assert build_error(recipe, "crc32", {"crc32.v": wrong}).splitlines()[-1] == (
        "error: module crc32 does not have the AXI4-Stream ports that Refab needs: it lacks rst; "
        "s_axis_tdata must be an input of 8 bits, but is an input of 32 bits; "
        "m_axis_tready must be an input of 1 bit, but is an output of 1 bit"
    )


@pytest.mark.parametrize(
    ("name", "sources", "top", "message"),
    [
        ("vivado", ["a.v"], "a", "use one of: icarus, verilator, ice40"),
        ("icarus", ["a.v"], "a; ls", "must be the name of a Verilog module"),
        ("icarus", ["a.v"], "refab_design", "reserved"),
        ("icarus", ["a.vhd", "a.vh"], "a", "at least one Verilog source"),
        ("icarus", ["a\nb.v"], "a", "rename"),
        ("icarus", ["../a.v"], "a", "outside"),
        ("icarus", [f"module_{number}.v" for number in range(5000)], "a", "too many"),
    ],
)
def test_bad_requests_are_refused(name, sources, top, message):
    with pytest.raises(BadInput, match=message):
        built_in_recipe(name, sources, top)


@each_recipe
def test_the_order_of_sources_does_not_matter(recipe):
    assert built_in_recipe(recipe, ["a.v", "b.v"], "a") == built_in_recipe(recipe, ["b.v", "a.v"], "a")


def test_each_tool_has_a_label_that_a_selector_can_match(monkeypatch, tmp_path):
    labels = tool_labels()
    assert set(labels) == {tool for name in RECIPE_NAMES for tool in built_in_recipe(name, ["a.v"], "a").tools}
    for tool, version in labels.items():
        assert version != "unknown"
        assert Selector.parse(f"{tool}={version}").matches(labels)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tool_labels() == {}
