"""The temporary folder and the limits of a job that a root launcher runs as another user."""

import json
import os
from contextlib import closing

import pytest

from refab_worker.launcher.temporary_folder import make_temporary_folder, release_temporary_folder, remove_spare_folders
from support.launcher import LauncherHarness
from support.unix_users import needs_root, open_folder
from support.waiting import wait_until


@needs_root
def test_another_users_job_owns_its_tmpdir_and_cannot_have_root_delete_through_it(tmp_path):
    with open_folder() as folder, closing(LauncherHarness(tmp_path)) as launcher:
        (environment := tmp_path / "environment").write_text(
            json.dumps({"REFAB_UMASK": "007", "REFAB_SOFT_LIMITS": "nofile=77"})
        )
        script = f"ln -s {folder}/daemon $TMPDIR/link && echo $(stat -c %U $TMPDIR) $(umask) $(ulimit -Sn) > report"
        program = {"folder": str(folder / "nobody"), "environment": str(environment), "unix_user": "nobody"}
        launcher.serve()
        launcher.run(script, 1, 2, temporary_prefix=f"{folder}/tmp-", **program)
        launcher.run("true", 3, temporary_prefix=f"{folder}/tmp-", **program | {"command": ["/missing"]})
        launcher.until(lambda: len(launcher.exited) == 3)

        assert launcher.exited == [(1, "exited"), (2, "exited"), (3, "cannot-start")]
        assert (folder / "nobody/report").read_text() == "nobody 0007 77\n"
        launcher.order("end")
        wait_until(lambda: not list(folder.glob("tmp-*")), "the folders to be removed")
        assert (folder / "daemon/own").exists()


def test_each_job_of_an_allocation_finds_an_empty_private_tmpdir_with_a_new_name(tmp_path):
    look = "echo $TMPDIR $(stat -c %a $TMPDIR) $(ls -A $TMPDIR) >> report; "
    endings = ["true", "true", "touch $TMPDIR/left", "chmod 777 $TMPDIR", "rmdir $TMPDIR; ln -s . $TMPDIR", "true"]
    with closing(LauncherHarness(tmp_path)) as launcher:
        launcher.serve()
        for ticket, ending in enumerate(endings, 1):
            launcher.run(look + ending, ticket, temporary_prefix=f"{tmp_path}/tmp-")
        launcher.until(lambda: len(launcher.exited) == len(endings))

        found = [line.split() for line in (tmp_path / "report").read_text().splitlines()]
        assert [rest for _, *rest in found] == [["700"]] * len(endings)
        names = {name for name, *_ in found}
        assert len(names) == len(endings)
        assert names.isdisjoint(map(str, tmp_path.iterdir()))
        launcher.order("end")
        wait_until(lambda: not list(tmp_path.glob("tmp-*")), "the spare folder to be removed")


def replace_with_that_of_another_user(folder):
    os.rmdir(folder)
    os.mkdir(folder, 0o700)
    os.chown(folder, 65534, -1)


@pytest.mark.parametrize(
    ("change", "is_reused"),
    [
        (os.listdir, True),
        (lambda folder: os.setxattr(folder, "user.note", b"left"), False),
        pytest.param(lambda folder: os.chown(folder, -1, 65534), False, marks=needs_root),
        pytest.param(replace_with_that_of_another_user, False, marks=needs_root),
    ],
    ids=["read", "extended attribute", "group", "replaced"],
)
def test_only_an_unchanged_tmpdir_is_kept_for_the_next_job(tmp_path, change, is_reused):
    prefix = f"{tmp_path}/tmp-"
    change(folder := make_temporary_folder(prefix, None))
    release_temporary_folder(folder, prefix, None)
    kept = list(tmp_path.iterdir())
    remove_spare_folders()

    assert len(kept) == is_reused


@pytest.mark.parametrize(
    "change",
    [
        os.rmdir,
        lambda folder: (folder / "file").touch(),
        lambda folder: folder.chmod(0o777),
        pytest.param(replace_with_that_of_another_user, marks=needs_root),
    ],
    ids=["removed", "filled", "opened to others", "replaced"],
)
def test_a_tmpdir_that_is_changed_between_two_jobs_is_not_used_again(tmp_path, change):
    prefix = f"{tmp_path}/tmp-"
    release_temporary_folder(make_temporary_folder(prefix, None), prefix, None)
    change(*tmp_path.iterdir())
    folder = make_temporary_folder(prefix, None)

    assert list(map(str, tmp_path.iterdir())) == [folder]
    assert (os.listdir(folder), os.stat(folder).st_mode & 0o777, os.stat(folder).st_uid) == ([], 0o700, os.getuid())


def test_a_launcher_that_loses_its_worker_removes_its_spare_tmpdir(tmp_path):
    with closing(LauncherHarness(tmp_path)) as launcher:
        launcher.serve()
        launcher.run("true", 1, temporary_prefix=f"{tmp_path}/tmp-")
        launcher.until(lambda: launcher.exited)
        launcher.link.close()
        launcher.process.wait(30)

    assert not list(tmp_path.glob("tmp-*"))
