"""Real cgroups, with /dev/full and /dev/zero standing in for cards."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from refab_worker.isolation.cgroups import Cgroups, own_cgroup, parent_for
from refab_worker.isolation.device_isolation import MECHANISMS, DeviceIsolation

FULL, ZERO, NULL = Path("/dev/full"), Path("/dev/zero"), Path("/dev/null")
JOIN = "import sys; from refab_worker.isolation.cgroups import join; join(sys.argv[1])\n"
OPEN = """
for line in sys.stdin:
    try:
        open(line.strip()).close()
        print("opened", flush=True)
    except PermissionError:
        print("denied", flush=True)
"""


@pytest.fixture(params=MECHANISMS, ids=lambda mechanism: mechanism.name)
def mechanism(request):
    if os.geteuid() or not os.access(own_cgroup(request.param.hierarchy) or "", os.W_OK):
        pytest.skip(f"needs root and a writable {request.param.name}")
    return request.param


@pytest.fixture
def cgroups(tmp_path):
    cgroups = Cgroups(str(tmp_path / "links"), f"refab-test-{os.getpid()}")
    yield cgroups
    for name in cgroups.names():
        cgroups.remove(name)


def start_in(cgroup):
    command = [sys.executable, "-c", JOIN + OPEN, cgroup]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def opens(job, *files):
    print(*files, sep="\n", file=job.stdin, flush=True)
    return [job.stdout.readline() == "opened\n" for _ in files]


def test_a_job_opens_its_own_card_and_what_refab_does_not_manage(mechanism, cgroups):
    isolation = DeviceIsolation(cgroups)
    assert isolation.choose([FULL, ZERO], [mechanism]) == mechanism.name
    (cgroup,) = isolation.confine("runner", managed=[FULL, ZERO], granted=[ZERO])
    assert os.path.dirname(cgroup) == parent_for(mechanism.hierarchy)
    with start_in(cgroup) as job:
        assert opens(job, FULL, ZERO, NULL) == [False, True, True]
        isolation.deny_new_files([FULL, ZERO, NULL], {"runner": [ZERO]})  # Another card has a new node.
        assert opens(job, FULL, ZERO, NULL) == [False, True, False]
    isolation.release("runner")
    assert (os.path.exists(cgroup), cgroups.names()) == (False, set())


def test_a_later_worker_removes_a_cgroup_with_all_that_is_left_in_it(mechanism, cgroups, tmp_path):
    cgroup = cgroups.make("runner", mechanism.hierarchy)
    os.mkdir(f"{cgroup}/the-jobs-own")
    with start_in(f"{cgroup}/the-jobs-own") as stray:
        assert opens(stray, NULL) == [True]
        Cgroups(str(tmp_path / "links"), "another-prefix").remove("runner")
        assert stray.wait(30) == -signal.SIGKILL
    assert not os.path.exists(cgroup)


def test_rules_that_have_no_effect_are_not_called_isolation(mechanism, cgroups, caplog):
    isolation = DeviceIsolation(cgroups)
    assert isolation.choose([FULL], [mechanism._replace(deny=lambda cgroup, devices: None)]) is None
    assert "no effect" in caplog.text
    assert (isolation.confine("runner", [FULL], []), cgroups.names()) == ([], set())


def test_nothing_is_enforced_without_device_nodes_or_without_the_hierarchy(cgroups, tmp_path, caplog):
    assert DeviceIsolation(cgroups).choose([tmp_path, tmp_path / "absent"]) is None
    assert not caplog.text
    assert DeviceIsolation(cgroups).choose([FULL], [MECHANISMS[0]._replace(hierarchy="absent")]) is None
    assert "not mounted" in caplog.text


def test_a_mechanism_is_chosen_before_any_node_exists_if_a_load_may_add_some(cgroups, mechanism):
    assert DeviceIsolation(cgroups).choose([], [mechanism]) is None
    assert DeviceIsolation(cgroups).choose([], [mechanism], expects_files=True) == mechanism.name
