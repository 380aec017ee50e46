"""A real worker's terminals and devices, as jobs meet them."""

import asyncio
import json
import os
import sys

import nats
import psutil
import pytest

from refab_common.contracts.jobs import JobSpec, Terminal
from refab_common.contracts.requests import ReadTerminal, WriteTerminal
from refab_common.errors import BadInput, Unreachable
from refab_common.runtime.requests import ask
from refab_worker.cgroups import own_cgroup
from support.cards import BOARD_COMMANDS, FakeHost
from support.cluster import LocalCluster
from support.image_files import build_bit
from support.waiting import wait_until

CARD, GPU, OTHER_GPU = "/dev/full", "/dev/zero", "/dev/random"
REPORT = f"""
import json, os
print(json.dumps([dict(os.environ), [file for file in {[CARD, GPU, OTHER_GPU]} if os.access(file, os.R_OK)]]))
"""
GPUS = "GPU 0: NVIDIA L4 (UUID: GPU-aaaa)\nGPU 1: NVIDIA H100 (UUID: GPU-bbbb)"

needs_cgroups = pytest.mark.skipif(
    os.geteuid() != 0 or not os.access(own_cgroup("devices") or own_cgroup("unified") or "", os.W_OK),
    reason="needs root and writable cgroups",
)


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    machine = FakeHost(tmp_path_factory.mktemp("machine"))
    machine.answer("nvidia-smi -L", GPUS)
    for minor, (uuid, node) in enumerate({"GPU-aaaa": GPU, "GPU-bbbb": OTHER_GPU}.items()):
        machine.answer(f"nvidia-smi -q -x -i {uuid}", f"<log><gpu><minor_number>{minor}</minor_number></gpu></log>")
        machine.link(f"dev/nvidia{minor}", node)
    (machine.root / "top.bit").write_bytes(build_bit())
    return machine


@pytest.fixture(scope="module")
def local(tmp_path_factory, machine):
    board = machine.add_board(**BOARD_COMMANDS, device_files=[CARD], variables={"BOARD": "{device}"})
    described = {
        "nodes": [{"name": "n1", "cpus": 4, "memory": "4G", "devices": [board.model_dump(exclude_defaults=True)]}],
        "images": [{"name": "top", "file": str(machine.root / "top.bit"), "functions": {"blink": 1}}],
    }
    settings = {
        "REFAB_STOP_GRACE": "10m",
        "REFAB_HEALTH_INTERVAL": "500ms",
        "REFAB_HOST_ROOT": str(machine.root),
        "PATH": f"{machine.root}/bin:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0,1",
    }
    with LocalCluster(tmp_path_factory.mktemp("home"), json.dumps(described), settings) as cluster:
        yield cluster
    assert not cgroups_of(cluster)


def cgroups_of(local):
    return [note.readlink() for note in local.home.glob("**/worker.n1/cgroups/*")]


def submit(local, *command, **needs):
    inherited = {"CUDA_VISIBLE_DEVICES": "7", "XILINX_VISIBLE_DEVICES": "7"}
    return local.client.submit_spec(JobSpec(command=command, **{"folder": "/"} | needs), env=inherited).id


def report(local, **needs):
    """A job's variables, and the stand-in device nodes that it may open."""
    job = submit(local, sys.executable, "-IS", "-c", REPORT, **needs)
    local.await_state(job, "succeeded")
    return json.loads(local.client.logs(job))


def region(local):
    return local.client.devices()[0].regions[0]


def test_jobs_are_told_exactly_what_they_got(local):
    plain, _ = report(local)
    assert (plain["REFAB_DEVICES"], plain["CUDA_VISIBLE_DEVICES"]) == ("[]", "")
    assert not {"XILINX_VISIBLE_DEVICES", "REFAB_GPU_SHARE", "BOARD"} & plain.keys()

    both, _ = report(local, functions={"blink": 1}, gpus=0.25, gpu_model="h100")
    assert (both["CUDA_VISIBLE_DEVICES"], both["REFAB_GPU_SHARE"], both["BOARD"]) == ("GPU-bbbb", "0.25", "card")
    nowhere = {"region": None, "function": None, "instance": None}
    assert json.loads(both["REFAB_DEVICES"]) == [
        {"device": "card", "region": 0, "function": "blink", "instance": 0, "address": "card"},
        {"device": "gpu1", **nowhere, "address": "GPU-bbbb", "model": "NVIDIA H100", "share": 0.25},
    ]


@needs_cgroups
def test_jobs_can_open_only_what_they_got(local):
    assert local.client.nodes()[0].isolation.startswith("cgroup")
    asked = ({}, {"gpus": 1, "gpu_model": "L4"}, {"device_type": "xc7a35t"}, {"gpus": 2}, {})
    assert [report(local, **needs)[1] for needs in asked] == [[], [GPU], [CARD], [GPU, OTHER_GPU], []]


@needs_cgroups
def test_a_cgroup_outlasts_a_crash_with_its_job_and_goes_with_it(local, tmp_path):
    wait_until(lambda: not cgroups_of(local), "earlier cgroups to go")
    script = f"touch began; until [ -e go ]; do sleep 0.02; done; test -r {GPU} && ! test -r {CARD}"
    job = submit(local, "sh", "-c", script, folder=str(tmp_path), gpus=1, gpu_model="L4")
    wait_until((tmp_path / "began").exists, "the job to begin")
    (cgroup,) = cgroups_of(local)
    # As a worker leaves it that dies between the end of a shift and the removal.
    (stale := cgroup.with_name(f"{cgroup.name}-stale")).mkdir()
    (note,) = local.home.glob("**/worker.n1/cgroups/*")
    note.with_name(f"stale{note.name}").symlink_to(stale)

    local.kill("worker:n1")
    wait_until(lambda: not stale.exists(), "the stale cgroup to go")
    assert cgroup.exists()
    (tmp_path / "go").touch()
    local.await_state(job, "succeeded")
    wait_until(lambda: not cgroup.exists(), "the job's cgroup to go")


def test_the_inventory_follows_the_hardware(local, machine):
    report(local, functions={"blink": 1})
    machine.write("board-0", "stranger")
    wait_until(lambda: region(local).image is None, "the stranger's load to be seen")

    machine.write("ill", "yes")
    machine.answer("nvidia-smi -L", GPUS.partition("\n")[0])
    wait_until(lambda: "too hot" in (region(local).reason or ""), "the card's fault")
    wait_until(lambda: '"nvidia-smi no longer lists it"' in json.dumps(list(local.client.events())), "the GPU's fault")
    machine.write("ill", "")
    machine.answer("nvidia-smi -L", GPUS)
    assert report(local, functions={"blink": 1}, gpus=2)[0]["CUDA_VISIBLE_DEVICES"] == "GPU-aaaa,GPU-bbbb"


class Session:
    """Talks to the worker as the gateway does."""

    def __init__(self, local, *command, folder="/", **terminal):
        spec = JobSpec(command=command, folder=str(folder), rerun=False, terminal=Terminal(**terminal))
        self.job = local.client.submit_spec(spec, export="none").id
        self._bus = psutil.Process(local.pid("worker:n1")).environ()["REFAB_NATS_URL"]
        self.shown, self.typed = b"", 0
        wait_until(lambda: any(attempt.started_at for attempt in local.client.job(self.job).attempts), "the start")

    def ask(self, query, patience=20):
        async def once():
            async with await nats.connect(self._bus) as client:
                return await ask(client, query, service="worker:n1", patience=patience)

        return asyncio.run(once())

    def type(self, keys, size=None, patience=20):
        self.ask(query := WriteTerminal(job=self.job, offset=self.typed, data=keys, size=size), patience)
        self.typed += len(keys)
        return query

    def read(self):
        chunk = self.ask(ReadTerminal(job=self.job, offset=len(self.shown), patience=2))
        self.shown += chunk.data
        return chunk

    def expect(self, text):
        wait_until(lambda: self.read() and text in self.shown, f"{text} on the terminal", 30)


def test_a_shell_on_a_terminal_takes_keys_sizes_and_ctrl_c_across_a_restart(local):
    session = Session(local, "bash", "--norc", rows=30, columns=100)
    session.type(b"stty size; stty -echo; echo quiet$((1 + 1)); read secret\n")
    session.expect(b"30 100\r\nquiet2")
    session.type(b"hunter2\n")
    counting = session.type(b"n=$((n + 1)); echo count$n\n")
    session.expect(b"count1")

    local.kill("worker:n1")
    session.ask(counting)
    session.type(b"", size=(40, 120))
    with pytest.raises(BadInput, match="rows and columns"):
        session.type(b"", size=(70_000, -1))
    session.type(b"sh -c 'trap \"exit 130\" INT; stty size >&2; while :; do sleep 0.05; done'\n")
    session.expect(b"40 120")
    session.type(b"\x03")
    session.type(b"echo status$? count$n length${#secret}; exit 7\n")
    wait_until(lambda: session.read().ended, "the end")

    assert local.await_state(session.job, "failed").exit_code == 7
    logs = local.client.logs(session.job)
    assert logs.startswith(session.shown)
    assert b"status130 count1 length7" in logs
    stored = b"".join(path.read_bytes() for path in local.home.rglob("*") if path.is_file())
    assert not [form for form in (b"hunter2", b"hunter2".hex().encode(), b"aHVudGVyM") if form in stored]


def test_keys_wait_for_a_job_that_is_not_reading_and_none_is_lost(local, tmp_path):
    script = "stty raw -echo; echo ready; until [ -e go ]; do sleep 0.01; done; head -c 393216 | wc -c"
    session = Session(local, "sh", "-c", script, folder=tmp_path)
    session.expect(b"ready")

    def type_the_rest(patience):
        while session.typed < 393216:
            session.type(b"x" * 65536, patience=patience)

    with pytest.raises(Unreachable, match="not reading"):
        type_the_rest(patience=0)
    (tmp_path / "go").touch()
    type_the_rest(patience=20)
    local.await_state(session.job, "succeeded")
    assert local.client.logs(session.job).split() == [b"ready", b"393216"]


def test_an_idle_shell_is_hung_up_but_output_keeps_it_alive(local):
    script = "for i in 1 2 3 4 5 6 7 8; do sleep 0.2; echo tick$i; done; exec bash --norc"
    session = Session(local, "sh", "-c", script, idle_timeout=1)
    assert local.client.wait(session.job, timeout=30).settled
    assert local.client.job(session.job).attempts[-1].outcome == "idle"
    assert b"tick8" in local.client.logs(session.job)
