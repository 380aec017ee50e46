"""The temporary folder and the limits of a job that a root launcher runs as another user."""

import json
from contextlib import closing

from support.launcher import LauncherHarness
from support.unix_users import needs_root, open_folder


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
        assert not list(folder.glob("tmp-*"))
        assert (folder / "daemon/own").exists()
