import os

import pytest

from refab_common.contracts.files import Entry, Listing
from refab_common.contracts.jobs import JobSpec
from refab_common.errors import BadInput
from refab_common.system.listings import PathPlaceholders, Unpacking, find_inputs, pack, walk
from refab_common.validation import checked


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"outputs": ["../x"]}, "outside the job's folder"),
        ({"outputs": ["/etc/x"]}, "outside the job's folder"),
        ({"outputs": ["x::a/../../x"]}, "outside the submitter's folder"),
        ({"outputs": ["x::/tmp/x"]}, "outside the submitter's folder"),
        ({"inputs": ["x::../x"]}, "outside the job's folder"),
        ({"checkpoint_files": [".."]}, "outside the job's folder"),
        ({"inputs": ["{job.__class__}"]}, "unknown placeholder"),
        ({"checkpoint_signal": "KILL"}, "not a signal that a job can catch"),
        ({"credentials": ["../T=t"]}, "cannot name a variable"),
        ({"credentials": ["pasted-token"]}, "a credential is VARIABLE=FILE"),
        ({"container": "--privileged"}, "read as an option"),
        ({"container": "alpine", "conda": "ml"}, "not both"),
        ({"local": True, "gpus": 1}, "a light one"),
    ],
)
def test_a_bad_spec_is_refused(fields, complaint):
    with pytest.raises(BadInput, match=complaint):
        checked(JobSpec, command=["true"], folder="/work", sandbox=True, **fields)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda data: (data / "loop").symlink_to(data), "link to a folder that holds it"),
        (lambda data: (data / "gone").symlink_to("nothing"), "cannot read"),
        (lambda data: os.mkfifo(data / "pipe"), "neither a file nor a folder"),
        (lambda data: (data / "same").write_text("other"), "both be called same"),
    ],
)
def test_inputs_that_cannot_travel_are_named(tmp_path, make, complaint):
    (tmp_path / "same").touch()
    (tmp_path / "data").mkdir()
    make(tmp_path / "data")
    spec = JobSpec(command=["true"], folder=str(tmp_path), inputs=["same", "data/"])
    with pytest.raises(BadInput, match=complaint):
        pack(find_inputs(spec, spec.inputs, PathPlaceholders()))


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda out: (out / "py").symlink_to(out.parent), "out/py is a link to"),
        (lambda out: (out / os.fsdecode(b"\xff")).symlink_to(out.parent), r"out/\xff is a link to"),
        (lambda out: (out / "loop").symlink_to(out), "out/loop is a link to a folder that holds it"),
        (lambda out: (out / "gone").symlink_to("nothing"), "out/gone, a link that leads to nothing"),
        (lambda out: os.mkfifo(out / "pipe"), "out/pipe is neither"),
    ],
)
def test_an_output_that_cannot_travel_is_named_and_costs_no_other(tmp_path, make, complaint):
    (out := tmp_path / "out").mkdir()
    (out / "a").touch()
    (out / "z").touch()
    make(out)
    problems = []
    listing = Listing.model_validate_json(pack(walk(out, "out", [out], problems), problems).listing)
    assert [entry.path for entry in listing.entries] == ["out", "out/a", "out/z"]
    assert [complaint in problem for problem in problems] == [True]


def test_files_keep_their_old_content_unless_all_the_new_ones_arrive(tmp_path):
    def cut_off():
        yield b"half"
        raise OSError(5, "Input/output error")

    def unpack():
        with Unpacking(tmp_path, durable=True) as unpacking:
            unpacking.add(Entry(path="a", digest="0" * 64), [b"new"])
            unpacking.add(Entry(path="b", digest="1" * 64), cut_off())
            unpacking.finish()

    (tmp_path / "a").write_text("old")
    with pytest.raises(BadInput, match="Input/output error"):
        unpack()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "old"}
