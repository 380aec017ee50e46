import os
import stat

import pytest

from refab_common.system.atomic_files import atomic_writer, write_atomically


@pytest.mark.parametrize(("options", "mode"), [({}, 0o600), ({"mode": 0o644}, 0o644)])
def test_the_file_is_replaced_and_has_its_mode_whatever_the_umask(tmp_path, options, mode):
    (path := tmp_path / "file").write_text("old")
    umask = os.umask(0o077)
    try:
        write_atomically(path, "new é", **options)
    finally:
        os.umask(umask)
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode), os.listdir(tmp_path)) == ("new é", mode, ["file"])


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(TypeError), atomic_writer(path) as file:
        file.writelines([b"half", None])
    assert (path.read_text(), os.listdir(tmp_path)) == ("old", ["file"])


def test_a_temporary_file_that_a_crash_left_is_removed(tmp_path):
    (tmp_path / ".draft").write_text("left behind")
    with atomic_writer(tmp_path / "file", temporary_name=".draft") as file:
        file.write(b"new")
    assert ((tmp_path / "file").read_text(), os.listdir(tmp_path)) == ("new", ["file"])
