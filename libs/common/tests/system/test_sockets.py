import stat
from pathlib import Path

import pytest

from refab_common.errors import RefabError
from refab_common.system.sockets import remove_socket_folder, socket_folder


def test_a_key_has_one_short_private_folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    key = tmp_path / ("long" * 50)
    folder = socket_folder(key)
    assert len(str(folder)) <= 48
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert socket_folder(Path(key.name)) == folder
    remove_socket_folder(tmp_path / "another")
    assert folder.exists()
    remove_socket_folder(key)
    assert not folder.exists()


def test_a_link_in_the_folders_place_is_neither_used_nor_removed(tmp_path: Path) -> None:
    folder = socket_folder(tmp_path)
    folder.rmdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(RefabError, match="private folder"):
        socket_folder(tmp_path)
    remove_socket_folder(tmp_path)
    assert folder.is_symlink()
    folder.unlink()
