"""A root cluster that is shared: ada is `nobody` on its node, and bob is `daemon`."""

import gzip
import json
import os
import pwd
import signal
from pathlib import Path

import psutil
import pytest

from refab import Client, Executor, Workflow
from refab_common.contracts.jobs import Terminal
from support.cluster import LocalCluster
from support.launcher import has_ended
from support.unix_users import give, needs_root, open_folder
from support.waiting import wait_until

pytestmark = needs_root

CLUSTER = """
nodes: [{name: n1, cpus: 2, memory: 4G, devices: [{name: fpga0, driver: emulated, type: emu, load_time: 1ms}]}]
images: [{name: zip, type: emu, functions: {gzip: 2}}]
"""
SECRET = "0123456789abcdef-of-the-cluster"
SETTINGS = {"REFAB_CONTAINER_RUNTIME": "none", "REFAB_HEARTBEAT_INTERVAL": "300ms", "REFAB_OTHER_SECRET": SECRET}
UNTIL_GO = "until [ -e go ]; do sleep 0.02; done"
CALL = r"""
use Socket; socket(S, AF_UNIX, SOCK_STREAM, 0); connect(S, pack_sockaddr_un($ARGV[0])) or die "$!\n";
syswrite(S, $ARGV[1]); shutdown(S, 1); print <S>
"""
ADDRESS = """address=$(echo "$REFAB_DEVICES" | sed 's/.*"address": "//; s/".*//'); """


@pytest.fixture(scope="module")
def local():
    """Its home can be passed through, so that only the modes that Refab sets keep anyone out."""
    with open_folder() as folder, LocalCluster(folder / "home", CLUSTER, SETTINGS) as cluster:
        yield cluster


def enrolled(local, name, unix_user):
    local.client.add_user(name, unix_user=unix_user)
    return Client(local.client.url, local.client.create_token(name).token)


@pytest.fixture(scope="module")
def ada(local):
    return enrolled(local, "ada", "nobody")


@pytest.fixture(scope="module")
def bob(local):
    return enrolled(local, "bob", "daemon")


@pytest.fixture
def shared():
    with open_folder() as folder:
        yield folder


@pytest.fixture
def folder(shared):
    return shared / "nobody"


def settled(client, job):
    assert client.wait(job, timeout=90).settled
    return client.job(job)


def run(client, command, folder="/", **options):
    return settled(client, client.submit(command, folder=folder, **options).id)


def output(client, command, **options):
    job = run(client, command, **options)
    assert job.state == "succeeded", (job.reason, client.logs(job.id, stderr=True))
    return client.logs(job.id).decode()


def test_each_job_has_its_own_users_ids_and_no_way_back_though_launchers_are_reused(local, ada, bob):
    script = "echo $USER $LOGNAME $HOME; grep -E '^(Uid|Gid|Groups|CapPrm|CapAmb)' /proc/self/status > /dev/stdout"
    parents = []
    for client, name in [(ada, "nobody"), (bob, "daemon")] * 2:
        user = pwd.getpwnam(name)
        parent, *words = output(client, f"echo $PPID; {script}", env={"USER": "root", "HOME": "/root"}).split()
        groups = sorted(os.getgrouplist(name, user.pw_gid))
        expected = [name, name, user.pw_dir, "Uid:", *[user.pw_uid] * 4, "Gid:", *[user.pw_gid] * 4, "Groups:", *groups]
        assert words == [*map(str, expected), "CapPrm:", "0" * 16, "CapAmb:", "0" * 16]
        parents.append(parent)
    assert len(set(parents)) < len(parents)
    assert output(local.client, "id -u; id -g") == f"0\n{os.getgid()}\n"
    assert output(ada, "echo $HOME", env={"USER": "nobody", "HOME": "/chosen"}) == "/chosen\n"


@pytest.mark.parametrize("sandbox", [False, True])
def test_an_unmapped_owner_and_a_missing_account_are_held_with_advice(local, shared, sandbox):
    for name, unix_user, advice in [("eve", None, "refab users change"), ("gil", "refab-absent", "add that account")]:
        client = enrolled(local, f"{name}{sandbox}", unix_user)
        job = run(client, ["touch", shared / "ran"], sandbox=sandbox)
        assert (job.state, job.reason.code) == ("held", "no-unix-user")
        assert advice in job.reason.message
        assert client.why(job.id).advice
    assert not (shared / "ran").exists()


def test_a_job_sees_no_secret_and_none_of_the_workers_files(local, ada, monkeypatch):
    monkeypatch.setenv("REFAB_TOKEN", token := json.loads((local.home / "client.json").read_text())["token"])
    monkeypatch.setenv("COPY", token)
    worker, data = local.pid("worker:n1"), local.home / "data/worker.n1"
    paths = [data, *data.rglob("*"), local.home / "client.json", f"/proc/{worker}/environ", "/proc/$PPID/environ"]
    script = (
        f"env; ls /proc/$$/fd; for path in {' '.join(map(str, paths))}; do ! [ -r $path -o -w $path ] || exit 1; done"
    )
    seen = output(ada, script)
    assert not [word for word in (token, SECRET, "REFAB_NATS") if word in seen]
    assert seen.split()[-3:] == ["0", "1", "2"]


def test_the_folder_and_the_streams_files_are_opened_as_the_user(ada, shared, folder):
    assert run(ada, "cat; echo e >&2", folder, stdin="own", stdout="logs/out", stderr="logs/err").state == "succeeded"
    assert [(path.owner(), path.read_text()) for path in (folder / "logs/out", folder / "logs/err")] == [
        ("nobody", "nobody's own\n"),
        ("nobody", "e\n"),
    ]
    (folder / "link").symlink_to(shared / "root/own")
    (folder / "log").symlink_to("/proc/self/fd/2")  # For the launcher, the worker's log.
    for streams in ({"stdout": "link"}, {"stdin": "link"}, {"stdin": "log"}):
        assert "Permission denied" in run(ada, "cat", folder, **streams).reason.message
    assert (shared / "root/own").read_text() == "root's own\n"
    assert run(ada, "true", shared / "daemon").reason.code == "missing-folder"


def test_a_sandbox_is_the_users_alone_and_outlives_a_restart_of_the_worker(local, ada, bob, folder):
    script = f"echo $PWD; cat own $KEY > out; echo changed > own; mkdir -p a/b; chmod 0 a; cd {folder}; {UNTIL_GO}"
    files = {"input": "own", "output": "out::results/out", "credential": {"KEY": "own"}, "stdout": "said"}
    job = ada.submit(script, folder=folder, **files).id
    wait_until(lambda: ada.logs(job), "the job to start")
    sandbox = Path(ada.logs(job).decode().strip())
    assert output(bob, f"ls {sandbox} {sandbox.parent} 2>&1 | grep -c denied", env={"LC_ALL": "C"}) == "2\n"
    local.kill("worker:n1")
    (folder / "go").touch()

    assert settled(ada, job).state == "succeeded"
    assert (folder / "results/out").read_text() == "nobody's own\n" * 2
    assert {path.owner() for path in (folder / "results", folder / "results/out", folder / "said")} == {"nobody"}
    wait_until(lambda: not sandbox.parent.exists(), "the sandbox to be removed")
    assert output(ada, "cat own", folder=folder, input="own") == "nobody's own\n"


def test_a_checkpoint_comes_back_as_the_users(ada, folder):
    script = "[ -e state ] && exec stat -c %U state; echo 1 > state; exit 85"
    assert output(ada, script, folder=folder, checkpoint="state", checkpoint_exit_code=85) == "nobody\n"


def test_the_submit_side_reads_and_writes_only_what_the_user_may(ada, shared, folder):
    (shared / "root/0").write_text("root's")
    (shared / "root/own").chmod(0o600)
    for files in ({"input": f"{shared}/root/{{index}}"}, {"credential": {"KEY": shared / "root/own"}}):
        job = run(ada, "cat * $KEY", folder, **files)
        assert (job.state, job.reason.code) == ("held", "missing-input")
        assert "Permission denied" in job.reason.message
    (folder / "link").symlink_to(shared / "root/own")
    for where, files in [(shared, {"output": "out"}), (folder, {"stdout": "link"})]:
        job = run(ada, "echo mine | tee out", where, sandbox=True, **files)
        assert (job.state, job.reason.code) == ("held", "undelivered")
    assert ((shared / "out").exists(), (shared / "root/own").read_text()) == (False, "root's own\n")


def test_links_that_a_job_leaves_lend_it_none_of_roots_rights(ada, shared, folder):
    script = f"cd ..; rm -r sandbox stdout; ln -s {shared}/root sandbox; ln -s {shared}/root/own stdout; pwd"
    job = run(ada, script, folder, new_files="all", output="own::taken", stdout="said")
    assert job.reason.code == "missing-output"
    wait_until(lambda: not os.path.lexists(ada.logs(job.id).strip()), "the sandbox to be removed")
    assert (os.listdir(folder), (folder / "own").read_text()) == (["own"], "nobody's own\n")
    assert (shared / "root/own").exists()


def test_a_job_reaches_its_own_function_and_only_while_it_has_it(ada, bob):
    script = f'{ADDRESS} echo $address >&2; perl -e "$CALL" $address data'
    script += '; for other in "${address%-*}-$((1 - ${address##*-}))" "${address%gzip*}control"; do'
    script += ' ! perl -e "$CALL" $other "?" 2> /dev/null || exit 1; done'
    for client in (ada, bob):
        job = run(client, script, function="gzip", env={"CALL": CALL})
        assert (job.state, gzip.decompress(client.logs(job.id))) == ("succeeded", b"data")
    address = Path(bob.logs(job.id, stderr=True).decode().strip())
    wait_until(lambda: address.owner() == "root", "the socket to be taken back")


def test_a_job_with_a_whole_region_loads_its_own_image_and_makes_no_socket_elsewhere(ada, shared):
    def load(address):
        orders = json.dumps({"identity": "mine", "instances": {address: "copy"}}).replace('"', r"\"")
        return f'perl -e "$CALL" $address "+{orders}"; '

    own = "${address%control}copy-0"
    script = ADDRESS + load(f"{shared}/root/socket") + load(own) + f'perl -e "$CALL" {own} " works"'
    assert output(ada, script, device_type="emu", env={"CALL": CALL}) == "mine works"
    assert not (shared / "root/socket").exists()


def test_a_terminal_is_the_users(ada):
    assert output(ada, "stat -c %U $(tty) > /dev/tty", terminal=Terminal(), rerun=False).strip() == "nobody"


def test_a_job_whose_launcher_is_stopped_does_not_escape_its_limits(ada, folder):
    job = ada.submit(f"echo $$ $PPID; {UNTIL_GO}", folder=folder, rerun=False).id
    wait_until(lambda: ada.logs(job), "the job to start")
    shell, launcher = map(int, ada.logs(job).split())
    process = psutil.Process(shell)
    os.kill(launcher, signal.SIGSTOP)
    assert settled(ada, job).reason.code == "lost"
    assert has_ended(process)


def test_a_workflows_files_are_read_and_its_steps_run_as_its_owner(local, ada, shared, folder):
    files = {
        "a.yaml": "command: id -un > a".encode("utf-16"),
        "b.sub": b"executable = /usr/bin/id\narguments = -un\noutput = b\nqueue\n",
        "c.sh": b"#!/bin/sh\n#SBATCH --output=c\nid -un\n",
        "d.dag": b"JOB d b.sub\n",
        "../root/job.yaml": b"command: touch leaked",
    }
    for name, content in files.items():
        give((folder / name).touch() or folder / name, "nobody", 0o755).write_bytes(content)
    workflow, before = Workflow(), []
    for name in files:
        before = [workflow.add(name[0].replace(".", "e"), file=folder / name, folder=folder, parents=before)]
    workflow.add("steps", "true", pre="id -un > pre", post="id -un > post", folder=folder)
    id = ada.submit_workflow(workflow).id
    settled(ada, id)

    nodes = {node.name: node for node in ada.graph(id).nodes}
    assert [name for name, node in nodes.items() if node.state != "succeeded"] == ["e"], nodes
    assert "job.yaml" in nodes["e"].reason.message
    assert {(folder / name).read_text() for name in ("a", "b", "c", "pre", "post")} == {"nobody\n"}
    assert not (folder / "leaked").exists()

    unmapped, workflow = enrolled(local, "una", None), Workflow()
    workflow.add("a", file=folder / "a.yaml", folder=folder)
    settled(unmapped, id := unmapped.submit_workflow(workflow).id)
    assert "mapped to no Unix user" in unmapped.graph(id).nodes[0].reason.message


def test_each_users_python_calls_run_as_that_user_in_an_interpreter_of_their_own(ada, bob):
    def identity(_):
        with open(f"/proc/{os.getppid()}/status") as status:
            return os.getresuid(), next(line.split()[1:] for line in status if line.startswith("Uid:"))

    for client, user in ((ada, "nobody"), (bob, "daemon")):
        uid = pwd.getpwnam(user).pw_uid
        with Executor(client, cpus=2, folder="/root") as pool:
            assert list(pool.map(identity, range(2))) == [((uid,) * 3, [str(uid)] * 4)] * 2
