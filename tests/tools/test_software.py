"""Jobs in real containers and conda environments. TEST_CONTAINER_RUNTIME names a runtime other than Apptainer."""

import gzip
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from refab import Client, Executor
from refab_common.units import MIB
from support.cluster import LocalCluster
from support.jobs.entering import first_line, running
from support.programs.tools import find_tool
from support.unix_users import needs_root, open_folder
from support.waiting import wait_until

CLUSTER = """
nodes: [{name: n1, cpus: 2, devices: [{name: fpga0, driver: emulated, type: emu, loaded: zip}]}]
images: [{name: zip, type: emu, functions: {gzip: 1}}]
"""
USE_DEVICE = r"""
use Socket; $ENV{REFAB_DEVICES} =~ /"address": "(.*?)"/;
socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, pack_sockaddr_un("$1")) or die;
syswrite(S, "data"); shutdown(S, 1); print <S>
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    runtime = os.environ.get("TEST_CONTAINER_RUNTIME") or find_tool("apptainer", "apptainer")
    settings = {
        "REFAB_CONTAINER_RUNTIME": str(runtime),
        "PATH": f"{Path(runtime).parent}:{os.environ['PATH']}",
        "MAMBA_ROOT_PREFIX": str(tmp_path_factory.mktemp("mamba")),
        "REFAB_STOP_GRACE": "2s",
    }
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A root folder with a shell and Perl, so that nothing is pulled."""
    root = tmp_path_factory.mktemp("image")
    programs = [shutil.which(name) for name in ("sh", "cat", "sleep", "perl")]
    modules = subprocess.check_output(
        ["perl", "-MSocket", "-e", 'print "$_\n" for values %INC, @DynaLoader::dl_shared_objects'], text=True
    )
    libraries = re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", *programs], text=True))
    for path in {*programs, "/bin/sh", *modules.split(), *libraries}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True, exist_ok=True)
    (root / "whose").write_text("the image's\n")
    return str(root)


def run(local, command, **options):
    job = local.client.submit(command, **options).id
    assert local.client.wait(job, timeout=60).settled
    print(local.client.logs(job, stderr=True).decode())
    return local.client.job(job)


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_container_has_the_jobs_folder_variables_and_exit_code(local, image, tmp_path, sandbox):
    (folder := tmp_path / "a:b, c").mkdir()
    (folder / "in").write_text("input\n")
    files = {"input": "in", "output": "out", "credential": {"TOKEN": "in"}} if sandbox else {}
    script = 'cat /whose in $TOKEN > out; echo "$GREETING $REFAB_JOB_ID"; exit 3'
    job = run(local, script, container=image, folder=folder, env={"GREETING": "a $b"}, **files)
    assert (job.exit_code, local.client.logs(job.id)) == (3, f"a $b {job.id}\n".encode())
    assert (folder / "out").read_text() == "the image's\n" + "input\n" * (1 + sandbox)


def test_a_container_reaches_its_device(local, image, tmp_path):
    job = run(local, ["perl", "-e", USE_DEVICE], container=image, function="gzip", folder=tmp_path)
    assert gzip.decompress(local.client.logs(job.id)) == b"data"


def test_a_containers_peak_is_measured_and_a_cancel_leaves_nothing(local, image, tmp_path):
    script = '$SIG{TERM} = "IGNORE"; vec($x, 200 << 20, 8) = 1; $| = 1; print "full"; sleep 1 while 1'
    job = local.client.submit(["perl", "-e", script], container=image, memory="1G", folder=tmp_path).id
    wait_until(lambda: local.client.logs(job), "the memory to be taken")
    local.client.cancel(job)
    assert 200 * MIB < local.await_state(job, "cancelled").peak_memory_bytes < 300 * MIB
    assert not [process for process in psutil.process_iter(["cmdline"]) if script in (process.info["cmdline"] or ())]


def test_a_container_cannot_exceed_its_namespaces_limit_on_processes(local, image, tmp_path):
    local.client.set_namespace("few", max_processes=100)
    script = "for (1 .. $ARGV[0]) { defined($pid = fork) or exit 1; $pid or sleep 3, exit } 1 while wait > 0"
    options = {"container": image, "folder": tmp_path, "namespace": "few"}
    jobs = [run(local, ["perl", "-e", script, count], **options) for count in ("20", "120")]
    assert [job.state for job in jobs] == ["succeeded", "failed"]


@pytest.mark.skipif("TEST_CONTAINER_RUNTIME" in os.environ, reason="only Apptainer's containers can be entered")
def test_a_command_and_a_forward_reach_into_a_container(local, image, tmp_path):
    listen = 'socket(S, AF_INET, SOCK_STREAM, 0); bind(S, pack_sockaddr_in(0, inet_aton("127.0.0.1"))); listen(S, 1);'
    script = f'use Socket; {listen} syswrite(STDOUT, "ready"); accept(C, S); syswrite(C, "hi"); sleep 600'
    options = {"container": image, "function": "gzip", "folder": tmp_path, "env": {"GREETING": "hello"}}
    with running(local.client, ["perl", "-e", script], **options) as id:
        assert (
            local.client.exec(id, "cat /whose; echo $GREETING $PWD").stdout
            == f"the image's\nhello {tmp_path}\n".encode()
        )
        assert gzip.decompress(local.client.exec(id, ["perl", "-e", USE_DEVICE]).stdout) == b"data"
        with local.client.open_port(id, *local.client.ports(id)) as channel:
            assert first_line(channel) == "hi"


def test_a_container_is_asked_for_its_checkpoint(local, image, tmp_path):
    script = "cat state && exit; trap 'echo saved > state; exit 0' USR1; while :; do sleep 0.1; done"
    options = {"checkpoint": "state", "checkpoint_signal": "USR1", "time": "3s", "retries": 1}
    job = run(local, script, container=image, folder=tmp_path, **options)
    assert (job.state, local.client.logs(job.id)) == ("succeeded", b"saved\n")


@needs_root
def test_a_container_and_an_activation_run_as_the_mapped_user(local, image):
    runtime = Path(local.env["REFAB_CONTAINER_RUNTIME"]).resolve()
    if not all(folder.stat().st_mode & 1 for folder in runtime.parents):
        pytest.skip("other users cannot reach this runtime; name another in TEST_CONTAINER_RUNTIME")
    local.client.add_user("bob", unix_user="daemon")
    bob = SimpleNamespace(client=Client(local.client.url, local.client.create_token("bob").token))
    with open_folder() as shared:
        root, folder = shutil.copytree(image, shared / "image"), shared / "daemon"
        root.chmod(0o755)
        script = 'open(F, ">out"); print F "$< ", <STDIN>;' + USE_DEVICE
        files = {"stdin": "own", "output": "out", "sandbox": True}
        job = run(bob, ["perl", "-e", script], container=str(root), function="gzip", folder=folder, **files)
        assert gzip.decompress(bob.client.logs(job.id)) == b"data"
        assert (folder / "out").read_text() == f"{folder.stat().st_uid} daemon's own\n"

        subprocess.run(["micromamba", "create", "-qy", "--offline", "-p", shared / "ml"], env=local.env, check=True)
        (hooks := shared / "ml/etc/conda/activate.d").mkdir(parents=True)
        (hooks / "a.sh").write_text("export HOOK=$(id -un)")
        job = run(bob, "echo $HOOK", conda=str(shared / "ml"), folder=folder)
        assert bob.client.logs(job.id) == b"daemon\n"


def test_a_conda_environment_is_activated_and_a_missing_one_fails_the_job(local, tmp_path):
    subprocess.run(["micromamba", "create", "-qy", "--offline", "-n", "ml"], env=local.env, check=True)
    prefix = Path(local.env["MAMBA_ROOT_PREFIX"], "envs/ml")
    for name, text in {
        "bin/tool": '#!/bin/sh\necho "$1 $HOOK $CONDA_PREFIX"',
        "etc/conda/activate.d/a.sh": "export HOOK=ran",
    }.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)
        (prefix / name).chmod(0o755)
    for environment in ("ml", str(prefix)):
        job = run(local, ["tool", "$a b"], conda=environment, folder=tmp_path)
        assert local.client.logs(job.id) == f"$a b ran {prefix}\n".encode()
    with running(local.client, conda="ml", folder=tmp_path) as id:
        assert local.client.exec(id, ["tool", "entered"]).stdout == f"entered ran {prefix}\n".encode()
    job = run(local, ["touch", "bare"], conda="absent", folder=tmp_path)
    assert (job.exit_code, os.listdir(tmp_path)) == (127, [])


def test_python_calls_in_a_conda_environment_share_an_interpreter(local, tmp_path):
    subprocess.run(["micromamba", "create", "-qy", "--offline", "-n", "calls"], env=local.env, check=True)
    prefix = Path(local.env["MAMBA_ROOT_PREFIX"], "envs/calls")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)

    with Executor(local.client, conda="calls", cpus=2, folder=tmp_path / "absent") as pool:
        found = list(pool.map(lambda _: (sys.prefix, os.environ["CONDA_PREFIX"], os.getppid()), range(3)))

    assert found == [(str(prefix), str(prefix), found[0][2])] * 3


@pytest.mark.skipif("TEST_CONTAINER_RUNTIME" in os.environ, reason="only Apptainer runs Python calls")
def test_python_calls_run_in_a_container(local, image, tmp_path):
    root = shutil.copytree(image, tmp_path / "image")
    python, library = os.path.realpath(sys.executable), Path(sysconfig.get_path("stdlib"))
    unneeded = shutil.ignore_patterns("site-packages", "test", "config-*", "__pycache__")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unneeded)
    linked = subprocess.run(["ldd", python, *library.glob("lib-dynload/*.so")], capture_output=True, text=True).stdout
    for path in {python, *map(os.path.normpath, re.findall(r"(/\S+) \(", linked))}:
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, root / path[1:])

    with Executor(local.client, container=str(root), python=python, folder=tmp_path / "absent") as pool:
        assert list(pool.map(lambda path: Path(path).read_text(), ["/whose"] * 2)) == ["the image's\n"] * 2
        assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
