"""Small files that ask for very much, and long ones that a careless reader would take hours over."""

import gzip
import os
import tracemalloc
from pathlib import Path

import pytest

from refab_common.errors import LONGEST_MESSAGE, BadInput
from refab_common.limits import DEEPEST_VALUE, LARGEST_IMAGE
from refab_common.text_files import source
from refab_common.units import MIB
from refab_devices.images import inspect_image
from refab_jobfiles import budget
from refab_jobfiles.context import ReadContext
from refab_jobfiles.reading import read_with_node_files
from refab_jobfiles.traces import detection
from refab_replay import files as exports

TRUE = "executable = /bin/true\n"
LONG = 1_000_000


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, files=None, **options):
        for name, content in {"given": text, "true.sub": TRUE + "queue", **(files or {})}.items():
            Path(name).write_text(content)
        return read_with_node_files(Path("given"), ReadContext(tmp_path, tmp_path, {}, **options))

    return read


def doubling(line, last, levels=28):
    """Files f0, f1 and so on, of which each names the next twice."""
    files = {f"f{at}": line.format("a", f"f{at + 1}") + line.format("b", f"f{at + 1}") for at in range(levels)}
    return files | {f"f{levels}": last}


def numbered(line, count):
    return "".join(line.format(at, at + 1) for at in range(count))


BOMBS = {
    "alias chain": ("k0: &k0 x\n" + numbered("k{1}: &k{1} [*k{0}]\n", 2000), "past the limit of 64 levels"),
    "merge chain": ("k0: &k0 {a: b}\n" + numbered("k{1}: &k{1} {{<<: *k{0}}}\n", 200), "past the limit of 64 levels"),
    "brackets": ("command: " + "[" * 100, "past the limit of 64 levels"),
    "variables": (
        f"variables: {{x: {'y' * 10_000}}}\nnodes: {{a: {{command: '{'${x}' * 10_000}'}}}}",
        "over the limit of 1 MiB",
    ),
    "macros": (TRUE + numbered("m{0} = $(m{1})$(m{1})\n", 50) + f"m50 = {'x' * 999}\nargs = $(m0)\nqueue", "of 1 MiB"),
    "empty macros": (TRUE + numbered("m{0} = $(m{1})$(m{1})\n", 50) + "args = $(m0)\nqueue", "more than 50,000 macros"),
    "macro loop": (TRUE + "a = $(b)\nb = $(a)\nargs = $(a)\nqueue", "past the limit of 60 levels"),
    "own name": (f"a = {'x' * 100_000}\na = {'$(a)' * 100_000}\nqueue", "over the limit of 1 MiB"),
    "queue count": (TRUE + "queue 10000001", "more than 10,000,000 jobs"),
    "unlike jobs": (TRUE + "queue 10000000 in a", "more than 1,000,000 nodes or unlike jobs"),
    "deep expression": (TRUE + f"request_cpus = {'(' * 999}1{')' * 999}\nqueue", "past the limit of 32 levels"),
    "long expression": (TRUE + f"request_cpus = {'1+' * 400_000}1\nqueue", "more than 20,000 parts"),
    "endless command": (TRUE + "queue from yes |", "over the limit of 16 MiB"),
    "edges": (f"JOB a true.sub\nJOB b true.sub\nPARENT {'a ' * 3000} CHILD {'b ' * 3000}", "more than 5,000,000 edges"),
    "range": ("command: x\narray: 0-2147483647:2", "at most 10000 separate ranges"),
    "functions": (f"command: x\nfunction: [{numbered('f{},', 257)}]", "more than 256 kinds"),
    "hosts": ("#!/bin/sh\n#SBATCH --exclude=n[1-999999999]\n", "over the limit of 16384 characters"),
    "wanted hosts": ("#!/bin/sh\n#SBATCH -w r[1-999999999]n[1-999999999]\n", "over the limit of 1024 characters"),
    "spaces in a slice": (TRUE + f"queue from [{' ' * LONG}x", "does not exist"),
    "a word in VARS": (f"JOB a true.sub\nVARS a {'x' * LONG}", "does not set a variable"),
    "continued lines": (TRUE + "args = \\\n" + f"{'x' * 99}\\\n" * 100_000 + "\nqueue", "over the limit of 1 MiB"),
    "open brackets": (TRUE + f"args = {'$$(' * 300_000}\nqueue", "the command is over 128 KiB"),
    "percent signs": (TRUE + f"args = $INT(1,{'%' * LONG})\nqueue", "has no value"),
    "spaces in a selector": (f"command: x\nrequire: '{' ' * 200_000}?'", "is not a selector"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_the_refusal_names_the_line_and_the_limit(read, name):
    text, cause = BOMBS[name]

    with pytest.raises(BadInput, match=rf"(?s)^given:[0-9]+: .*{cause}") as refusal:
        read(text)

    assert len(str(refusal.value)) <= LONGEST_MESSAGE


@pytest.mark.parametrize("value", ["{1} * 99999999999", 'pow("a", 99999999999)', "round(1, -999999999)", "9" * 5000])
def test_an_expression_cannot_make_a_huge_value(read, value):
    [warning] = read(f"{TRUE}request_cpus = {value}\nqueue").warnings

    assert "gives no number here" in warning


@pytest.mark.parametrize(
    ("top", "files"),
    [
        ("SPLICE a f0", doubling("SPLICE {} {}\n", "JOB a true.sub")),
        ("INCLUDE f0", doubling("INCLUDE {1}\n", "")),
        (TRUE + "include : f0\nqueue", doubling("include : {1}\n", "")),
        (
            "nodes: {a: {include: f0}}",
            {name: f"nodes:\n{text}" for name, text in doubling(" {}: {{include: {}}}\n", " a: {}").items()},
        ),
    ],
    ids=["splice", "dag", "submit", "yaml"],
)
def test_files_that_include_the_next_twice_are_refused(read, monkeypatch, top, files):
    monkeypatch.setattr(budget, "INNER_INCLUSIONS", 50)

    with pytest.raises(BadInput, match="more than 150 files included by included files"):
        read(top, files)


def test_many_splices_may_each_have_some_of_their_own(read, monkeypatch):
    monkeypatch.setattr(budget, "INNER_INCLUSIONS", 0)

    assert len(read(numbered("SPLICE s{} f0\n", 20), doubling("SPLICE {} {}\n", "JOB a true.sub", 2)).nodes) == 20 * 11


def test_the_look_at_sub_workflows_that_double_ends(read, monkeypatch):
    monkeypatch.setattr("refab_jobfiles.reading.MOST_CHECKS_PER_FILE", 2)
    monkeypatch.setattr(budget, "INNER_INCLUSIONS", 50)
    files = doubling("SUBDAG EXTERNAL {} {}\n", "JOB a true.sub")

    assert len(read("SUBDAG EXTERNAL a f0", files).nodes) == 1
    with pytest.raises(BadInput, match="files included by included files"):
        read("SUBDAG EXTERNAL a f0", files, every_node=True)


def test_a_value_may_nest_up_to_the_limit(read):
    def nested(depth):
        return "command: " + "[" * (depth - 1) + "x" + "]" * (depth - 1)

    with pytest.raises(BadInput, match="must be text"):
        read(nested(DEEPEST_VALUE))
    with pytest.raises(BadInput, match="nest too deeply"):
        read(nested(DEEPEST_VALUE + 1))


READERS = {
    "job": source.read_source,
    "trace": detection.read_workload,
    "export": lambda path: list(exports.read_lines(path)),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_gzip_bomb_is_refused_without_being_held(tmp_path, monkeypatch, reader):
    monkeypatch.setattr(detection, "LARGEST_TRACE", 16 * MIB)
    monkeypatch.setattr(exports, "LARGEST_EXPORT", 16 * MIB)
    (path := tmp_path / "bomb.gz").write_bytes(gzip.compress(b" " * MIB) * 1000)

    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="unpacked, it is over the limit of 16 MiB"):
            READERS[reader](path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 8 * MIB


@pytest.mark.parametrize("reader", [*READERS.values(), inspect_image])
def test_a_huge_file_and_a_device_are_refused_unread(tmp_path, reader):
    (path := tmp_path / "sparse").touch()
    os.truncate(path, LARGEST_IMAGE + 1)

    with pytest.raises(BadInput, match="is over the limit of"):
        reader(path)
    with pytest.raises(BadInput, match=r"is a device|is not a file"):
        reader(Path("/dev/zero"))


def test_a_file_of_empty_lines_is_refused(tmp_path):
    (path := tmp_path / "lines.gz").write_bytes(gzip.compress(b"\n" * MIB) * 20)

    with pytest.raises(BadInput, match="more than 20,000,000 lines"):
        detection.read_workload(path)
