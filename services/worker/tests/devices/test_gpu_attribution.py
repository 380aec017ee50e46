"""Dividing a GPU's use among jobs where NVML tells only a part, and summing up a job's samples."""

import os
import shutil
import subprocess

import pytest

from refab_devices.nvidia_usage import GpuReading
from refab_worker.devices.gpu_attribution import (
    HIDDEN_NOTE,
    NO_MEMORY_NOTE,
    NO_UTILIZATION_NOTE,
    JobReading,
    Other,
    find_owner,
    job_reading,
    outside_use,
)
from refab_worker.launcher.meter import GpuGrant, GpuMeter, GpuSample

NO_SUCH_PID = 2**22 + 1


def test_a_process_belongs_to_the_job_from_whose_launcher_or_container_it_descends(tmp_path):
    shutil.copy(shutil.which("cat"), server := tmp_path / "nvidia-cuda-mps-server")
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child,
        subprocess.Popen([server], stdin=subprocess.PIPE) as mps,
    ):
        assert find_owner(child.pid, {os.getppid(): "a"}, may_be_hidden=True) == "a"
        assert find_owner(child.pid, {}, may_be_hidden=True) is Other.OUTSIDE
        assert find_owner(mps.pid, {os.getpid(): "a"}, may_be_hidden=True) is Other.MPS
    assert find_owner(NO_SUCH_PID, {}, may_be_hidden=True) is Other.HIDDEN
    assert find_owner(NO_SUCH_PID, {}, may_be_hidden=False) is Other.OUTSIDE


@pytest.mark.parametrize(
    ("reading", "owners", "of_a_share", "of_the_whole"),
    [
        pytest.param(
            GpuReading(900, 0.8, {1: 100, 2: 200, 3: 600}, {1: 0.25, 2: 0.25, 3: 0.3}),
            {1: "a", 2: "a", 3: "b"},
            JobReading(300, 0.5),
            JobReading(300, 0.5),
            id="own processes",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: 300, 3: 600}, {3: 0.8}),
            {1: "a", 3: Other.OUTSIDE},
            JobReading(300, 0),
            JobReading(300, 0),
            id="idle beside a busy process",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: 900}, {1: 0.8}),
            {1: Other.HIDDEN},
            JobReading(None, None, note=HIDDEN_NOTE),
            JobReading(850, 0.8, True, HIDDEN_NOTE),
            id="host pids in a container",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: 900}, {645400: 0.8}),
            {1: "a"},
            JobReading(900, None, note=NO_UTILIZATION_NOTE),
            JobReading(900, 0.8, True, NO_UTILIZATION_NOTE),
            id="host pids only in the samples",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: 870, 2: 30}, {2: 0.8}),
            {1: "a", 2: Other.MPS},
            JobReading(870, None, note=NO_UTILIZATION_NOTE),
            JobReading(870, 0.8, True, NO_UTILIZATION_NOTE),
            id="MPS",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: 900}, {}),
            {1: "a"},
            JobReading(900, None, note=NO_UTILIZATION_NOTE),
            JobReading(900, 0.8, True, NO_UTILIZATION_NOTE),
            id="busy with no samples yet",
        ),
        pytest.param(
            GpuReading(900, None, {1: 900}, None),
            {1: "a"},
            JobReading(900, None, note=NO_UTILIZATION_NOTE),
            JobReading(900, None, note=NO_UTILIZATION_NOTE),
            id="MIG",
        ),
        pytest.param(
            GpuReading(900, 0.8, {1: None}, {1: 0.8}),
            {1: "a"},
            JobReading(None, 0.8, note=NO_MEMORY_NOTE),
            JobReading(850, 0.8, True, NO_MEMORY_NOTE),
            id="memory not available",
        ),
    ],
)
def test_a_job_gets_only_figures_that_are_known_to_be_its_own(reading, owners, of_a_share, of_the_whole):
    assert job_reading(reading, owners, "a", whole=False, outside=50) == of_a_share
    assert job_reading(reading, owners, "a", whole=True, outside=50) == of_the_whole


def test_outside_use_is_what_no_job_accounts_for():
    reading = GpuReading(1000, 0.9, {1: 100, 2: 200, 3: 300}, {1: 0.2, 2: 0.3, 3: 0.4}, frozenset({3}))
    assert outside_use(reading, {1: "a", 2: Other.OUTSIDE, 3: Other.OUTSIDE}, ["a"]) == (900, 0.3)
    assert outside_use(reading, {1: "a", 2: Other.HIDDEN, 3: Other.OUTSIDE}, ["a", "b"]) is None


def metered(*samples, suspended=False):
    meter = GpuMeter(GpuGrant(2, None, False))
    for seconds, memory, utilization in samples:
        note = HIDDEN_NOTE if utilization is None else None
        meter.add(GpuSample(seconds, memory, utilization, False, note), suspended, idle_warning=60)
    return meter.usage(age=100)


def test_utilisation_is_a_mean_over_time_and_busy_time_a_sum_over_gpus():
    usage = metered((25, 900, 1), (75, 100, 0.2))
    assert (usage["gpu_peak_memory_bytes"], usage["gpu_utilization"], usage["gpu_seconds"]) == (900, 0.4, 80)


def test_a_job_that_was_hidden_once_it_had_opened_its_gpu_is_not_said_to_have_used_nothing():
    usage = metered((5, 0, 0), (95, None, None))
    assert (usage["gpu_method"], usage["gpu_peak_memory_bytes"], usage["gpu_utilization"]) == ("none", None, None)


def test_only_an_unbroken_stretch_that_is_known_to_be_idle_counts():
    assert metered((40, 1, 0), (30, 1, 0), (1, 1, 1))["gpu_idle_seconds"] == 70
    assert metered((40, 1, 0), (1, 1, 0.01), (40, 1, 0), (1, 1, None), (40, 1, 0))["gpu_idle_seconds"] is None
    assert metered((90, 1, 0), suspended=True)["gpu_idle_seconds"] is None


def test_a_job_that_ends_before_its_first_reading_is_not_said_to_have_used_nothing():
    usage = metered()
    assert (usage["gpu_method"], usage["gpu_peak_memory_bytes"], usage["gpu_utilization"]) == ("none", None, None)
    assert "not run long enough" in usage["gpu_note"]
