import os
import pwd
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refab_common.errors import BadInput
from refab_common.system import unix_users
from refab_common.system.listings import pack
from refab_common.system.unix_users import NoUnixUser, acting_as, acting_as_stranger, choose_user, expand_home, opener
from support.unix_users import give, needs_root, open_folder


@pytest.fixture
def folder():
    with open_folder() as made:
        yield made


@pytest.fixture
def nobody():
    return choose_user("nobody", allow_root=False)


def ids():
    return os.getresuid(), os.getresgid(), os.getgroups()


@needs_root
@pytest.mark.parametrize(
    ("mapped", "advice"),
    [(None, "refab users change"), ("root", "REFAB_ALLOW_ROOT_JOBS"), ("refab-absent", "add that account")],
)
def test_root_refuses_with_advice(mapped, advice):
    with pytest.raises(NoUnixUser, match=advice):
        choose_user(mapped, allow_root=False)


@needs_root
def test_allowing_root_opens_it_only_to_those_mapped_to_it(monkeypatch):
    assert choose_user("root", allow_root=True) is None
    with pytest.raises(NoUnixUser):
        choose_user(None, allow_root=True)
    monkeypatch.setattr(pwd, "getpwnam", lambda name: pwd.getpwuid(0))
    with pytest.raises(NoUnixUser, match="mapped to toor"):
        choose_user("toor", allow_root=False)


@pytest.mark.parametrize("mapped", [None, "root", "nobody", "refab-absent"])
def test_an_ordinary_process_stays_itself(monkeypatch, mapped):
    monkeypatch.setattr(unix_users.os, "getuid", lambda: 1000)
    assert choose_user(mapped, allow_root=False) is None


@needs_root
def test_one_thread_changes_and_gets_all_back_after_an_error(folder, nobody):
    before = ids()
    with ThreadPoolExecutor(1) as other:
        other.submit(ids).result()

        def read_roots_file():
            with acting_as(nobody._replace(groups=(nobody.gid, 4242))):
                assert ids() == ((0, nobody.uid, 0), (before[1][0], nobody.gid, before[1][2]), [4242, nobody.gid])
                assert other.submit(ids).result() == before
                assert (expand_home("~/a"), expand_home("~root")) == (f"{nobody.home}/a", pwd.getpwuid(0).pw_dir)
                (folder / "root/own").read_text()

        with pytest.raises(PermissionError):
            read_roots_file()
    assert ids() == before


@needs_root
def test_a_link_to_an_open_file_of_the_process_is_refused(folder, nobody):
    with (folder / "root/own").open() as held:
        (link := folder / "nobody/link").symlink_to(f"/proc/self/fd/{held.fileno()}")
        with acting_as(nobody):
            assert link.read_text() == "root's own\n"
            with pytest.raises(PermissionError):
                open(link, opener=opener).close()


@needs_root
def test_a_digest_that_was_worked_out_for_one_user_is_not_told_to_another(folder, nobody):
    with (large := folder / "large").open("wb") as file:
        file.truncate(5 << 20)
    give(large, "daemon", 0o600)
    with acting_as(choose_user("daemon", allow_root=False)):
        assert pack([("large", large)]).files
    with acting_as(nobody), pytest.raises(BadInput, match="Permission denied"):
        pack([("large", large)])


@needs_root
def test_a_first_import_works_where_the_user_cannot_look(folder, nobody, monkeypatch):
    (folder / "root/imported_late.py").write_text("import imported_later\n")
    (folder / "root/imported_later.py").write_text("VALUE = 7\n")
    monkeypatch.syspath_prepend(folder / "root")
    with acting_as(nobody):
        assert __import__("imported_late").imported_later.VALUE == 7
        assert os.geteuid() == nobody.uid
    del sys.modules["imported_late"], sys.modules["imported_later"]


@needs_root
def test_a_stranger_gets_only_what_the_account_shows_to_all(folder):
    for name, mode in {"shown": 0o644, "key": 0o600}.items():
        (folder / name).touch()
        (folder / name).chmod(mode)
    with acting_as_stranger():
        open(folder / "shown", opener=opener).close()
        for kept in (folder / "key", folder / "root/own", "/proc/self/status"):
            with pytest.raises(PermissionError):
                open(kept, opener=opener).close()
