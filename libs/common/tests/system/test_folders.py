"""Trees of folders that are deeper than Python's limit on recursion, or than the longest path."""

import os

import pytest

from refab_common.contracts.files import Entry
from refab_common.errors import BadInput
from refab_common.system.folders import make_folders, remove_tree, walk_tree
from refab_common.system.listings import Unpacking, pack, walk
from support.jobs.folders import nest

DEEP = "/".join("d" * 1500)


@pytest.fixture
def top(tmp_path):
    (top := tmp_path / "top").mkdir()
    yield top
    remove_tree(top)


def test_a_tree_beyond_the_longest_path_is_walked_and_removed_without_following_links(top, tmp_path):
    (tmp_path / "kept").write_text("")
    (top / "link").symlink_to(tmp_path)
    nest(top, 2500)
    (top / "d").chmod(0)
    found = [entry.path for entry in walk_tree(top, unlock=True) if not entry.is_folder]
    assert sorted(found) == ["d/" * 2500 + "file", "link"]
    remove_tree(top)
    assert os.listdir(tmp_path) == ["kept"]


def test_a_walk_does_not_leave_its_tree_when_a_folder_is_moved_out(top, tmp_path):
    nest(top, 2)
    entries = walk_tree(top)
    assert next(entries).name == "file"
    (top / "d/d").rename(tmp_path / "moved")
    with pytest.raises(OSError, match="was moved"):
        next(entries)


def test_no_folder_is_made_on_the_way_to_a_path_that_is_too_long(top):
    with pytest.raises(OSError, match="too long"):
        make_folders(top / DEEP / DEEP)
    assert not os.listdir(top)


def test_a_deep_tree_is_packed_and_unpacked(top):
    nest(top, 1500)
    found = list(walk(top / "d", "d", [top]))
    ((digest, path),) = pack(found).files.items()
    (top / "copy").mkdir()
    with Unpacking(top / "copy", durable=False) as unpacking:
        unpacking.add(Entry(path=found[-1][0], digest=digest), path)
        unpacking.finish()
    assert (top / "copy" / DEEP / "file").read_text() == "deep"


def test_unpacking_a_path_that_is_too_long_is_refused_and_leaves_nothing(top):
    def unpack():
        with Unpacking(top, durable=False) as unpacking:
            for path in (f"{DEEP}/file", "d/" * 2045 + "file"):
                unpacking.add(Entry(path=path, digest="0" * 64), [b"deep"])

    with pytest.raises(BadInput, match=r"too long.*put the folder in an archive") as raised:
        unpack()
    assert (len(str(raised.value)) < 500, os.listdir(top)) == (True, [])


def test_a_long_chain_of_links_is_refused(top):
    for number in range(1500):
        (top / str(number)).symlink_to(str(number + 1))
    with pytest.raises(BadInput, match="symbolic links"):
        pack(walk(top, ".", [top]))
