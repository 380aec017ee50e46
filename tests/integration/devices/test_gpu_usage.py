"""A real cluster measures its jobs' GPUs through nvidia-ml-py, and a stand-in for NVIDIA's library."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from refab import Client
from refab_common.units import GIB
from support.cluster import LocalCluster
from support.hardware.nvml import StandInNvml
from support.receivers.notifications import Receivers
from support.waiting import wait_until

GPU, OTHER = "GPU-aaaa", "GPU-bbbb"
SETTINGS = {"REFAB_GPU_SAMPLE_INTERVAL": "100ms", "REFAB_GPU_IDLE_WARNING": "300ms", "CUDA_VISIBLE_DEVICES": "0,1"}
CLUSTER = "nodes: [{name: n1, cpus: 8, memory: 8G}, {name: n2, cpus: 4, memory: 8G, gpus: 2, labels: {kind: emulated}}]"


def new_nvml(folder):
    nvml = StandInNvml(folder)
    nvml.add_card(GPU, "NVIDIA H100", memory_bytes=80 * GIB, capability="9.0")
    nvml.add_card(OTHER, "Tesla P100", capability="6.0")
    return nvml


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    return new_nvml(tmp_path_factory.mktemp("nvml"))


@pytest.fixture(scope="module")
def receivers():
    with Receivers() as servers:
        yield servers


@pytest.fixture(scope="module")
def local(tmp_path_factory, nvml, receivers):
    channels = (home := tmp_path_factory.mktemp("home")) / "notifications.yaml"
    channels.touch(0o600)
    channels.write_text(json.dumps({"channels": {"hook": {"url": receivers.webhook_url}}}))
    with LocalCluster(home, CLUSTER, SETTINGS | nvml.variables) as cluster:
        yield cluster


class GpuJob:
    """A job with a child process, which the test has use a GPU. The job ends when that child is killed."""

    def __init__(self, local, *options):
        self._local = local
        command = ("sh", "-c", "sleep 150 & echo $!; wait")
        self.id = local.json("submit", "--gpu-model", "H100", *options, "--", *command)["id"]
        local.await_state(self.id, "running")
        wait_until(lambda: local.client.logs(self.id), "the job's pid")
        self.pid = int(local.client.logs(self.id))

    @property
    def job(self):
        return self._local.client.job(self.id)

    @property
    def usage(self):
        return self.job.attempts[-1].usage

    def await_usage(self, condition):
        wait_until(lambda: (usage := self.usage) and condition(usage), f"the usage of job {self.id}")

    def finish(self):
        os.kill(self.pid, 15)
        return self._local.await_state(self.id, "succeeded")


def outside_use(local):
    return local.client.nodes()[0].gpus_used_outside


def test_each_job_has_its_own_figures_and_the_one_that_exceeds_its_share_is_killed(local, nvml):
    modest, greedy = (GpuJob(local, "--gpu-memory", "20G", "--on-memory-overuse", "kill") for _ in range(2))
    nvml.use(GPU, modest.pid, "15G", percent=60)
    nvml.use(GPU, greedy.pid, "5G", percent=10)
    modest.await_usage(lambda usage: usage.gpu_peak_memory_bytes == 15 * GIB and (usage.gpu_utilization or 0) > 0.25)
    nvml.use(GPU, greedy.pid, "64G", percent=10)
    failed = local.await_state(greedy.id, "failed")
    assert failed.reason.message == "killed: its GPU memory reached 64 GiB, over its share of 20 GiB on n1"
    assert failed.attempts[0].usage.gpu_utilization <= 0.1

    modest.await_usage(lambda usage: usage.gpu_overused_by)
    blame = modest.finish().warnings[0]
    assert blame == f"job {greedy.id} exceeded its share of the same GPU, which left less for this one"
    usage = local.json("show", modest.id)["attempts"][0]["usage"]
    assert (usage["gpu_peak_memory_bytes"], 0.15 < usage["gpu_utilization"] <= 0.6) == (15 * GIB, True)
    for words in (("show", modest.id), ("usage", modest.id)):
        assert "at least 15 GiB, by nvml processes" in local.refab(*words).stdout
    for words in (("jobs",), ("usage",)):
        assert "at least 15 GiB" in local.refab(*words).stdout
    assert "GPU: at least 15 GiB" in modest.job._repr_html_()
    points = local.client.usage_series(modest.id).points  # The monitor makes them from `job-usage-sampled`.
    assert (max(point.gpu_memory_bytes or 0 for point in points), points[-1].gpu_seconds > 0) == (15 * GIB, True)
    assert outside_use(local) == {}

    sacct = f"{local.refab('slurm-path').stdout.strip()}/sacct"
    fields = [sacct, "-nP", "-j", modest.id, "-o", "TRESUsageInMax"]
    assert ",gres/gpumem=15360M,gres/gpuutil=" in subprocess.check_output(fields, env=local.env, text=True)
    allocated = subprocess.check_output([*fields[:-1], "AllocTRES"], env=local.env, text=True)
    assert "gres/gpu=1,gres/gpumem=20G" in allocated


def test_the_measured_use_reaches_the_accounts_and_the_owners_message(local, nvml, receivers):
    job = GpuJob(local, "--gpus", "0.5", "--name", "accounted", "--notify", "end")
    nvml.use(GPU, job.pid, "15G", percent=40)
    job.await_usage(lambda usage: usage.gpu_peak_memory_bytes == 15 * GIB and usage.gpu_utilization)
    attempt = job.finish().attempts[0]
    hours = (attempt.ended_at - attempt.started_at) / 3600
    row = next(row for row in local.client.accounting(by="name") if row.key == "accounted")
    assert (row.gpu_hours, row.unmeasured_gpu_hours) == (pytest.approx(hours / 2, abs=1e-8), 0)
    assert row.used_gpu_hours == pytest.approx(hours * attempt.usage.gpu_utilization, abs=1e-8)
    assert 0 < row.gpu_efficiency <= 0.8
    [message] = receivers.await_about("(accounted) succeeded")
    assert "Peak GPU memory: at least 15 GiB (nvml processes)" in message.body


def test_by_default_overuse_and_an_idle_gpu_are_warned_about(local, nvml):
    job = GpuJob(local, "--gpus", "0.25")
    nvml.use(GPU, job.pid, "30G")
    wait_until(lambda: len(job.job.warnings) == 2, "both warnings")
    assert "0.25 GPUs (H100)" in local.refab("show", job.id).stdout
    overuse, idle = job.finish().warnings
    assert overuse == "its GPU memory reached 30 GiB, over its share of 20 GiB"
    assert idle.startswith("it left its GPU idle for ")


def test_a_suspended_job_goes_on_when_it_is_released(local, nvml):
    job = GpuJob(local, "--gpus", "0.25", "--on-memory-overuse", "suspend")
    nvml.use(GPU, job.pid, "30G")
    wait_until(lambda: job.job.reason, "the suspension")
    assert job.job.reason.message == "suspended: its GPU memory reached 30 GiB, over its share of 20 GiB on n1"
    local.refab("release", job.id)
    job.finish()


def test_an_outside_process_keeps_jobs_off_but_a_desktop_does_not(local, nvml):
    nvml.use(OTHER, os.getppid(), "900M", percent=30, kind="graphics")
    nvml.use(GPU, os.getpid(), "58G")
    wait_until(lambda: outside_use(local) == {"gpu0": 0.75}, "the outside use of one GPU")
    waiting = local.json("submit", "--gpu-memory", "30G", "--", "true")["id"]
    wait_until(lambda: local.json("why", waiting)["code"] == "gpus-used-outside", "the reason")
    assert "processes outside Refab are using about 60 GiB (75%) of n1/gpu0" in local.refab("why", waiting).stdout
    assert "75% of gpu0" in local.refab("nodes").stdout
    local.await_state(local.json("submit", "--gpus", "1", "--gpu-model", "P100", "--", "true")["id"], "succeeded")

    nvml.use(GPU, os.getpid(), "600M", percent=90)  # It is small, but it computes.
    local.await_state(waiting, "succeeded")
    assert outside_use(local) == {"gpu0": 0.05}
    nvml.release()
    wait_until(lambda: not outside_use(local), "the outside use to end")


def test_htcondors_requirements_choose_a_gpu_that_is_new_enough(local, tmp_path):
    def submit(requirements):
        text = (
            f"executable = /usr/bin/printenv\narguments = CUDA_VISIBLE_DEVICES\nrequest_gpus = 1\n{requirements}\nqueue"
        )
        (tmp_path / "job.sub").write_text(f"should_transfer_files = NO\n{text}")
        return local.await_state(local.json("submit", "job.sub", cwd=tmp_path)["id"], "succeeded")

    assert local.client.logs(submit("gpus_maximum_capability = 6").id).split() == [OTHER.encode()]
    on_emulated = submit('requirements = (CUDACapability >= 7.0) && kind == "emulated"')
    usage = on_emulated.attempts[0].usage
    assert (usage.gpu_method, usage.gpu_peak_memory_bytes, usage.gpu_utilization) == ("emulated", 0, 0)


@pytest.mark.heavy
def test_figures_outlast_a_crash_of_the_worker_and_everything_replays(local, nvml, tmp_path):
    job = GpuJob(local, "--gpus", "0.5", "--on-memory-overuse", "hold")
    nvml.use(GPU, job.pid, "30G", percent=50)
    job.await_usage(lambda usage: usage.gpu_peak_memory_bytes == 30 * GIB)
    nvml.use(OTHER, os.getpid(), "8G")
    local.kill("worker:n1")
    wait_until(lambda: outside_use(local) == {"gpu1": 0.5}, "the outside use, without the job's")
    nvml.use(GPU, job.pid, "41G")
    assert local.await_state(job.id, "held").reason.code == "gpu-memory-limit"
    nvml.release()
    wait_until(lambda: not outside_use(local), "the outside use to end")
    (tmp_path / "export").write_text(local.refab("events", "export").stdout)
    local.refab("events", "replay", "--verify", tmp_path / "export")


@pytest.mark.heavy
def test_an_operator_can_have_idle_jobs_ended_and_outside_use_is_known_from_the_start(tmp_path):
    nvml = new_nvml(tmp_path)
    nvml.use(OTHER, os.getpid(), "8G")
    settings = SETTINGS | nvml.variables | {"REFAB_GPU_IDLE_TIMEOUT": "5s"}
    with LocalCluster(tmp_path / "home", "nodes: [{name: n1, cpus: 4, memory: 8G}]", settings) as local:
        first, *_ = (event["data"]["node"] for event in local.client.events() if event["type"] == "node-reported")
        assert first["gpus"][1]["outside_share"] == 0.5

        busy = GpuJob(local, "--gpus", "0.5")
        nvml.use(GPU, busy.pid, "1G", percent=5)
        idle = GpuJob(local, "--gpus", "0.5")
        nvml.use(GPU, idle.pid, "1G")
        assert local.await_state(idle.id, "failed").reason.code == "gpu-idle"
        busy.finish()


@pytest.mark.heavy
def test_jobs_are_told_when_the_process_ids_of_the_workers_container_hide_their_use(tmp_path):
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a process id namespace")
    nvml = new_nvml(tmp_path)
    local = LocalCluster(tmp_path / "home", env=SETTINGS | nvml.variables)
    (tmp_path / "cluster.yaml").write_text("nodes: [{name: n1, cpus: 4, memory: 8G}]")
    script = '"$@" up --detach --cluster cluster.yaml >&2; echo ready; read line; "$@" down >&2'
    command = [*unshare, "sh", "-c", script, "sh", sys.executable, "-P", "-m", "refab_cli"]
    with subprocess.Popen(
        command, env=local.env, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as inside:
        inside.stdout.readline()
        local.client = Client(**json.loads((local.home / "client.json").read_text()))
        part, whole = GpuJob(local, "--gpus", "0.25"), GpuJob(local, "--gpus", "1", "--gpu-model", "P100")
        for job, gpu, host_pid in ((part, GPU, 4_000_001), (whole, OTHER, 4_000_002)):
            nvml.use(gpu, job.pid, "10G", percent=50, reported_pid=host_pid)

        part.await_usage(lambda usage: (usage.gpu_method, usage.gpu_peak_memory_bytes) == ("none", None))
        whole.await_usage(lambda usage: (usage.gpu_method, usage.gpu_peak_memory_bytes) == ("nvml device", 10 * GIB))
        for job in (part, whole):
            assert "the process ids of the worker's container hide" in local.refab("show", job.id).stdout
        assert outside_use(local) == {}
