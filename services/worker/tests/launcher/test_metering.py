"""Peaks, limits and orphans of real processes, by cgroup where this machine allows one, and by /proc."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from refab_common.units import MIB
from refab_worker.execution.orphans import RUNNER_MARK, end_orphans
from refab_worker.isolation import memory_cgroups
from refab_worker.isolation.cgroups import UNIFIED, Cgroups, members, own_cgroup
from refab_worker.launcher import processes
from refab_worker.launcher.gauges import CgroupGauge
from refab_worker.launcher.meter import interval
from support.launcher import LauncherHarness, has_ended
from support.waiting import wait_until

pytestmark = pytest.mark.slow

PRELUDE = """
import mmap, os, time
def touch(size):
    return mmap.mmap(-1, size << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
def fork(count, work):
    pids = [os.fork() or (work(), os._exit(0)) for _ in range(count)]
    for pid in pids:
        os.waitpid(pid, 0)
"""
SPIN = "while not os.path.exists('go'): pass"


def python(code):
    return f"exec {shlex.quote(sys.executable)} -I -S -c {shlex.quote(PRELUDE + code)}"


@pytest.fixture(params=["cgroup", "proc"])
def place(request):
    if request.param == "proc":
        return memory_cgroups.CgroupLocation()
    if not (found := memory_cgroups.find_location()).parent:
        pytest.skip("needs a writable memory cgroup")
    return found


@pytest.fixture
def launcher(tmp_path, place):
    driven = LauncherHarness(tmp_path, place=place)
    driven.serve()
    yield driven
    driven.close()
    assert not (driven.journal.cgroup and os.path.exists(driven.journal.cgroup))


by_cgroup_only = pytest.mark.parametrize("place", ["cgroup"], indirect=True)
by_proc_only = pytest.mark.parametrize("place", ["proc"], indirect=True)


def finish(launcher, ticket=1):
    launcher.until(lambda: ticket in launcher.exits)
    return launcher.exits[ticket]


def measure(launcher, code, **limits):
    launcher.run(python(code), 1, limits=limits)
    return finish(launcher)


def assert_peak(ended, mebibytes):
    assert (ended.outcome, ended.exit_code) == ("exited", 0)
    assert ended.peak_memory_bytes / MIB == pytest.approx(mebibytes, rel=0.05, abs=16)


def go_after_samples(launcher, ready):
    wait_until(ready, "the job to be ready")
    since = time.time()
    launcher.until(lambda: sum(sample.at > since for sample in launcher.samples) >= 2)
    (launcher.folder / "go").touch()


@pytest.mark.parametrize(
    "code",
    [
        "held = touch(500); time.sleep(0.05); held.close(); time.sleep(0.1)",
        "fork(1, lambda: (touch(500), time.sleep(0.05))); time.sleep(0.1)",
        "held = touch(500); os._exit(0)",
    ],
    ids=["in the middle", "in a child", "just before exit"],
)
def test_a_brief_peak_is_caught(launcher, place, code):
    ended = measure(launcher, code)
    assert_peak(ended, 500)
    assert ended.usage.method.startswith("cgroup" if place.parent else "proc")
    assert ended.usage.peak_is_lower_bound == (not place.parent)
    assert ended.usage.peak_at <= ended.at


@pytest.mark.parametrize(
    ("code", "count", "mebibytes"),
    [
        ("fork(4, lambda: (touch(100), open(f'ready{os.getpid()}', 'w'), wait_for('go')))", 4, 400),
        ("held = touch(300); fork(8, lambda: (open(f'ready{os.getpid()}', 'w'), wait_for('go')))", 8, 300),
    ],
    ids=["children add up", "what forks share counts once"],
)
def test_a_peak_is_of_the_whole_tree(launcher, code, count, mebibytes):
    launcher.run(python(code), 1)
    go_after_samples(launcher, lambda: len(list(launcher.folder.glob("ready*"))) == count)
    assert_peak(finish(launcher), mebibytes)


@by_cgroup_only
def test_a_cgroup_needs_no_sample_to_add_children_up(launcher):
    launcher.order("pace", 3600, time.monotonic() + 3600)
    code = """
time.sleep(0.2)
def child():
    held = touch(100)
    open(f'ready{os.getpid()}', 'w')
    while sum(name.startswith('ready') for name in os.listdir()) < 4:
        pass
fork(4, child)
"""
    ended = measure(launcher, code)
    assert_peak(ended, 400)
    assert len(launcher.samples) <= 3


def test_file_cache_is_no_part_of_a_peak_and_causes_no_kill(launcher, place):
    if any(
        part.fstype == "tmpfs" and launcher.folder.is_relative_to(part.mountpoint)
        for part in psutil.disk_partitions(True)
    ):
        pytest.skip("files in tmpfs are memory")
    code = """
held, block = touch(25), bytes(1 << 20)
with open('big', 'w+b', buffering=0) as file:
    os.unlink('big')
    for _ in range(2048):
        file.write(block)
    file.seek(0)
    while file.read(1 << 20):
        pass
    wait_for('go')
"""
    launcher.run(python(code), 1, limits={"memory_bytes": 200 * MIB, "on_memory_overuse": "kill"})
    if place.parent:
        launcher.until(lambda: launcher.exits or any(s.usage.file_cache_bytes > 200 * MIB for s in launcher.samples))
    (launcher.folder / "go").touch()
    assert_peak(ended := finish(launcher), 30)
    assert (ended.usage.file_cache_bytes > 200 * MIB) if place.parent else ended.usage.file_cache_bytes is None


@pytest.mark.parametrize(("is_cached", "policy"), [(False, "kill"), (True, "suspend")])
def test_no_policy_acts_on_a_file_that_was_mapped_between_two_samples(launcher, place, is_cached, policy):
    with open(launcher.folder / "data", "wb") as file:
        file.write(bytes(60 * MIB))
        if not is_cached:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    code = """
open('ready', 'w'); wait_for('map')
with open('data') as file:
    mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[::4096]
open('unmapped', 'w'); wait_for('go')
"""
    launcher.run(python(code), 1, limits={"memory_bytes": 40 * MIB, "on_memory_overuse": policy})
    wait_until((launcher.folder / "ready").exists, "the job to start")
    (own := psutil.Process(launcher.process.pid)).suspend()
    (launcher.folder / "map").touch()
    try:
        wait_until((launcher.folder / "unmapped").exists, "the file to be read")
    finally:
        own.resume()
    since = time.time()
    launcher.until(lambda: launcher.exits or sum(sample.at > since for sample in launcher.samples) >= 2)
    (launcher.folder / "go").touch()
    launcher.until(lambda: launcher.exits or launcher.suspended)

    assert (launcher.exited, launcher.suspended) == ([(1, "exited")], [])
    if place.parent:
        assert_peak(launcher.exits[1], 3)
        assert not launcher.exits[1].usage.overused


def test_cache_that_grows_in_the_middle_of_a_reading_is_not_taken_for_the_jobs_memory(tmp_path, monkeypatch):
    written = 0

    def charge():
        (tmp_path / "memory.stat").write_text(f"anon 0 file {written} shmem 0")
        for name in ("memory.current", "memory.peak"):
            (tmp_path / name).write_text(str(written))

    def traffic_and_then_a_write(pid):
        nonlocal written
        written += 100 * MIB
        charge()
        return written - 100 * MIB

    charge()
    monkeypatch.setattr(processes, "disk_traffic", lambda pid: 0)
    with closing(CgroupGauge(str(tmp_path))) as gauge:
        monkeypatch.setattr(processes, "disk_traffic", traffic_and_then_a_write)
        assert gauge.read([], now=1).at_least == 0


def test_a_tiny_job_after_a_huge_one_has_its_own_peak(launcher):
    launcher.run(python("held = touch(500)"), 1)
    launcher.run("true", 2)
    assert 0 < finish(launcher, 2).peak_memory_bytes < 4 * MIB
    assert_peak(launcher.exits[1], 500)


@by_proc_only
def test_the_monitor_is_spared_most_of_a_long_run_of_tiny_jobs(launcher):
    launcher.run("true", *range(400))
    finish(launcher, 399)
    assert all(ended.peak_memory_bytes for ended in launcher.exits.values())
    assert 200 < sum(sample.final for sample in launcher.samples) < 400


@by_proc_only
def test_tiny_jobs_far_into_an_array_are_thinned_out_sooner(launcher):
    program = {"command": ["true"], "folder": "/", "unix_user": "root", "allow_root": True}
    launcher.order("run", program, [[index, f"1.{index}", 1] for index in range(1000, 1100)])
    finish(launcher, 1099)
    assert 16 < sum(sample.final for sample in launcher.samples) < 100


def test_a_peak_never_falls_and_each_figure_has_its_own_name(launcher):
    code = """
reserved = mmap.mmap(-1, 2 << 30, flags=mmap.MAP_PRIVATE)
touch(200).close()
held = touch(50)
fork(1, lambda: sum(iter(lambda: time.process_time() < 0.2, False)))
open('ready', 'w')
wait_for('go')
"""
    launcher.run(python(code), 1)
    go_after_samples(launcher, (launcher.folder / "ready").exists)
    running, ended = launcher.samples[-1], finish(launcher)

    peaks = [sample.peak_memory_bytes for sample in launcher.samples]
    assert peaks == sorted(peaks)
    assert_peak(ended, 200)
    assert running.usage.resident_bytes / MIB == pytest.approx(50, abs=16)
    assert running.usage.virtual_bytes > 2048 * MIB
    assert 0.15 < running.usage.cpu_seconds <= ended.usage.cpu_seconds


@by_cgroup_only
def test_a_shift_in_a_device_cgroup_is_measured_and_leaves_its_launcher_alive(tmp_path, place):
    launcher, cgroups = (
        LauncherHarness(tmp_path, place=place),
        Cgroups(str(tmp_path / "links"), f"refab-test-{os.getpid()}"),
    )
    try:
        launcher.serve(cgroup := cgroups.make("runner", "devices" if own_cgroup("devices") else UNIFIED))
        ended = measure(launcher, "held = touch(100)")
        assert_peak(ended, 100)
        assert (ended.usage.method.startswith("cgroup"), members(cgroup)) == (True, [launcher.process.pid])
        launcher.order("end")
        wait_until(lambda: launcher.journal.read().ended, "the runner to end")
        assert (members(cgroup), members(launcher.journal.cgroup)) == ([], [launcher.process.pid])
    finally:
        launcher.close()
        cgroups.remove("runner")


@by_cgroup_only
def test_a_job_that_leaves_its_cgroup_is_measured_by_proc(launcher, place):
    leave = f"open('{place.worker_cgroup}/cgroup.procs', 'wb', buffering=0).write(b'0')"
    launcher.run(python(f"{leave}; touch(100).close(); open('ready', 'w'); wait_for('go')"), 1)
    wait_until((launcher.folder / "ready").exists, "the job to be ready")
    launcher.until(lambda: launcher.samples and launcher.samples[-1].usage.method == "proc")
    (launcher.folder / "go").touch()
    assert_peak(ended := finish(launcher), 100)
    assert (ended.usage.method, ended.usage.peak_is_lower_bound) == ("proc", True)


def test_sampling_slows_down_with_age_and_with_the_pool():
    assert [interval(age) for age in (0, 1, 10, 60, 86400)] == [1 / 16, 0.5, 4, 16, 16]
    assert [interval(age, pace=20) for age in (0, 86400)] == [32, 32]


def test_a_job_over_its_memory_is_killed_whole(launcher):
    code = "fork(2, lambda: (touch(60), time.sleep(600)))"
    ended = measure(launcher, code, memory_bytes=100 * MIB, on_memory_overuse="kill")
    assert (ended.outcome, ended.exit_code) == ("memory-limit", 137)
    assert ended.peak_memory_bytes > 100 * MIB
    assert not psutil.Process(launcher.process.pid).children()


@by_proc_only
def test_a_job_that_overran_and_exited_before_the_kill_keeps_its_exit_code(launcher):
    code = "open('ready', 'w'); wait_for('go'); held = touch(100); os._exit(3)"
    launcher.run(python(code), 1, limits={"memory_bytes": 50 * MIB, "on_memory_overuse": "kill"})
    wait_until((launcher.folder / "ready").exists, "the job to start")
    (job,) = (own := psutil.Process(launcher.process.pid)).children()
    own.suspend()
    (launcher.folder / "go").touch()
    wait_until(lambda: job.status() == psutil.STATUS_ZOMBIE, "the job to exit")
    own.resume()

    ended = finish(launcher)
    assert (ended.outcome, ended.exit_code, ended.usage.overused) == ("exited", 3, ("memory",))


@by_proc_only
@pytest.mark.parametrize(("burst", "overused"), [(0, ("cpu",)), (600, ())])
def test_cpu_overuse_counts_only_after_the_burst(launcher, burst, overused):
    ended = measure(launcher, "while time.process_time() < 0.5: pass", cpus=0.01, cpu_burst=burst)
    assert (ended.exit_code, ended.usage.overused) == (0, overused)


@by_proc_only
def test_a_throttled_job_gets_no_more_than_it_asked_for(launcher):
    launcher.run(python(SPIN), 1, limits={"cpus": 0.1, "on_cpu_overuse": "throttle"})
    launcher.until(lambda: any(sample.age > 1.5 and sample.usage.overused for sample in launcher.samples))
    (launcher.folder / "go").touch()
    ended = finish(launcher)
    assert (ended.exit_code, ended.usage.overused) == (0, ("cpu",))
    assert ended.usage.cpu_seconds < 0.1 * launcher.samples[-1].age + 0.2


@by_proc_only
@pytest.mark.parametrize("ending", ["resume", "cancel"])
def test_a_job_suspended_for_its_cpu_use_waits_for_a_word(launcher, ending):
    launcher.run(python(SPIN), 1, limits={"cpus": 0.01, "on_cpu_overuse": "suspend"})
    launcher.until(lambda: launcher.suspended)
    (job,) = psutil.Process(launcher.process.pid).children()
    wait_until(lambda: job.status() == psutil.STATUS_STOPPED, "the job to stop")
    if ending == "resume":
        (launcher.folder / "go").touch()
        launcher.order("resume", 1, "cpu")
    else:
        launcher.order("recall", [1], True)
    assert finish(launcher).exit_code == {"resume": 0, "cancel": 143}[ending]
    assert [resource for _, resource, _ in launcher.suspended] == ["cpu"]


def test_an_orphan_that_hid_from_its_parent_and_its_mark_is_found(launcher, place):
    launcher.run("(setsid env -i sleep 600 & echo $! > new; mv new pid); exec sleep 600", 1)
    wait_until((launcher.folder / "pid").exists, "the orphan")
    orphan = psutil.Process(int((launcher.folder / "pid").read_text()))
    launcher.until(lambda: launcher.journal.current and orphan.pid in launcher.journal.current.children)
    launcher.process.kill()
    launcher.process.wait()

    end_orphans("no mark", {} if place.parent else launcher.journal.current.children, launcher.journal.cgroup)
    assert has_ended(orphan)
    memory_cgroups.remove_abandoned(place)
    assert not list(Path(place.parent).glob(f"refab-launcher-{launcher.process.pid}-*"))


def test_an_orphan_is_waited_for_while_it_frees_its_memory(tmp_path):
    command = python("held = touch(500); print(flush=True); time.sleep(600)")
    with subprocess.Popen(["sh", "-c", command], env={RUNNER_MARK: str(tmp_path)}, stdout=subprocess.PIPE) as orphan:
        orphan.stdout.readline()
        end_orphans(str(tmp_path), {}, None)
        assert orphan.poll() == -signal.SIGKILL


def test_a_process_that_is_reaped_while_its_threads_are_listed_uses_no_memory(monkeypatch):
    with subprocess.Popen(["true"]) as child:
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(processes, "descendants", lambda: [child.pid])
        monkeypatch.setattr(os, "listdir", lambda folder: [])
        assert [(process.pid, process.resident) for process in processes.read_descendants()] == [(child.pid, 0)]
