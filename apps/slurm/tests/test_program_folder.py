"""The folder that `refab slurm-path` prints."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from refab_common.system.slurm_programs import PROGRAMS, write_slurm_programs

ROOT = Path(__file__).parents[3]


def test_installing_refab_installs_none_of_slurms_commands():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].keys().isdisjoint(PROGRAMS)


@pytest.mark.slow
def test_the_programs_of_a_wheel_in_a_folder_with_a_space_need_no_active_environment(tmp_path):
    installation = tmp_path / "my tools"
    venv.create(installation, symlinks=True)
    (packages,) = installation.glob("lib/python*/site-packages")
    with zipfile.ZipFile(
        next(iter(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])))
    ) as wheel:
        wheel.extractall(packages)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    installed = set(installation.rglob("*"))
    env = {"PATH": "/usr/bin:/bin", "REFAB_HOME": str(tmp_path / "home")}

    command = [installation / "bin/python", "-B", "-m", "refab_cli", "slurm-path"]
    folder = Path(subprocess.check_output(command, env=env, cwd="/", text=True).strip())

    assert set(installation.rglob("*")) == installed  # So the installation may be read-only.
    assert sorted(os.listdir(folder)) == sorted(PROGRAMS)
    assert str(ROOT / "apps") not in (folder / "scontrol").read_text()
    assert subprocess.check_output([folder / "scontrol", "show", "hostnames", "n[1-2]"], env=env) == b"n1\nn2\n"


def test_a_program_that_was_deleted_is_written_again(tmp_path):
    folder = write_slurm_programs(tmp_path)
    (folder / "sinfo").unlink()

    assert write_slurm_programs(tmp_path) == folder
    assert subprocess.check_output([folder / "sinfo", "--version"]).startswith(b"slurm ")
    assert sys.executable in (folder / "sinfo").read_text()


def test_a_link_in_the_folders_place_is_not_used(tmp_path):
    folder = write_slurm_programs(tmp_path)
    folder.rename(tmp_path / "elsewhere")
    folder.symlink_to(tmp_path / "elsewhere")

    with pytest.raises(PermissionError, match="remove it"):
        write_slurm_programs(tmp_path)
