"""Whether a node takes a folder for the one that a job was submitted from."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from refab_common.system.shared_folders import is_same_folder, machine_holding

ANOTHER_MACHINE = ("another-host", "another-boot")


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(file_system):
        mounts = [
            SimpleNamespace(mountpoint=path, fstype=kind)
            for path, kind in (("/", "ext4"), (str(tmp_path), file_system))
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    return mount


def test_a_folder_is_the_same_on_its_own_machine_unless_it_was_replaced(tmp_path):
    inode, machine = tmp_path.stat().st_ino, machine_holding(tmp_path)
    assert is_same_folder(tmp_path, inode, machine)
    assert not is_same_folder(tmp_path, inode + 1, machine)


@pytest.mark.parametrize(
    ("on_node", "submitter", "is_same"),
    [
        pytest.param("xfs", ANOTHER_MACHINE, False, id="cloned disks"),
        pytest.param("xfs", (socket.gethostname(), "an-earlier-boot"), True, id="after a restart"),
        pytest.param("nfs4", ANOTHER_MACHINE, True, id="submitted on the file server"),
        pytest.param("xfs", (), True, id="run on the file server"),
        pytest.param("lustre", (), True, id="mounted on both"),
    ],
)
def test_equal_inode_numbers_are_not_enough_on_the_disks_of_two_machines(tmp_path, mount, on_node, submitter, is_same):
    mount(on_node)
    assert is_same_folder(tmp_path, tmp_path.stat().st_ino, submitter) == is_same
