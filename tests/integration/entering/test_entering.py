"""`refab exec` and `refab forward`, on a real cluster whose gateway speaks TLS."""

import asyncio
import base64
import hashlib
import json
import os
import random
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme
from websockets.sync.client import connect as connect_websocket

from refab import BadInput, Channel, Client, Forbidden, NotFound, Refused, Workflow
from refab_common.bus.connection import connect
from refab_common.contracts.requests.channels import ChannelOutput, OpenedChannel, Written
from refab_common.units import MIB
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from refab_ops.local_cluster.ports import free_port
from support.cluster import LocalCluster
from support.command_line.terminal_window import window_with
from support.jobs.entering import SERVER, dial, exchange, first_line, refab_process, running, serving, wait_for_end_of
from support.unix_users import needs_root, open_folder
from support.waiting import wait_until

NODES = """
nodes: [{name: n.1, cpus: 8, memory: 16G, devices: [{name: fpga0, driver: emulated, type: emu, loaded: zip}]}]
images: [{name: zip, type: emu, functions: {gzip: 1}}]
"""
WEBSOCKET_SERVER = """
from websockets.sync.server import serve
def shout(connection):
    for message in connection:
        connection.send(message.upper())
with serve(shout, "127.0.0.1", 0) as server:
    print(server.socket.getsockname()[1], flush=True)
    server.serve_forever()
"""


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    # With such a grace, a command that ignored SIGTERM would keep its job alive for longer than any test waits.
    settings = {"REFAB_STOP_GRACE": "10m"}
    authority, folder = trustme.CA(), tmp_path_factory.mktemp("tls")
    issued = authority.issue_cert("127.0.0.1", "localhost")
    for part, pem in {
        "CA": authority.cert_pem,
        "CERT": issued.cert_chain_pems[0],
        "KEY": issued.private_key_pem,
    }.items():
        pem.write_to_path(folder / part)
        settings[f"REFAB_TLS_{part}"] = str(folder / part)
    settings["REFAB_CONTAINER_RUNTIME"] = str(docker := tmp_path_factory.mktemp("bin") / "docker")
    docker.write_text('#!/bin/sh\n[ "$1" = run ] && echo ready && exec sleep 600\n')
    docker.chmod(0o755)
    with LocalCluster(tmp_path_factory.mktemp("home"), NODES, settings) as cluster:
        assert cluster.client.url.startswith("https://")
        yield cluster


@pytest.fixture(scope="module")
def job(local):
    with running(local.client) as id:
        yield id


@pytest.fixture(scope="module")
def server(local):
    with serving(local.client) as id_and_port:
        yield id_and_port


# refab exec


@pytest.mark.parametrize("sandbox", [False, True])
def test_a_command_has_the_jobs_folder_environment_cgroups_and_devices(local, tmp_path, sandbox):
    facts = "pwd; cat /proc/self/cgroup; env | sort | sha256sum; echo $GREETING $REFAB_DEVICES; ls /proc/self/fd"
    options = {"folder": tmp_path, "sandbox": sandbox, "env": {"GREETING": "hello"}, "function": "gzip"}
    with running(local.client, f'echo "$({facts})"; exec sleep 600', **options) as id:
        seen = local.client.exec(id, facts).stdout
        assert seen == local.client.logs(id)
    assert b'hello [{"device": "fpga0"' in seen
    assert seen.startswith(bytes(tmp_path)) != sandbox


@needs_root
def test_a_command_and_a_connection_have_the_jobs_user(local):
    local.client.add_user("bob", unix_user="daemon")
    bob = Client(local.client.url, local.client.create_token("bob").token, local.client.ca)
    listen = "use IO::Socket; $|=1; $s = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 1); "
    greet = "print $s->sockport; print {$s->accept} 'hi'; sleep 600"
    with open_folder() as shared, running(bob, ["perl", "-e", listen + greet], folder=shared / "daemon") as id:
        done = bob.exec(id, "id -un; id -run; cat own > /dev/stdout; cat ../root/own")
        assert (done.stdout, done.returncode) == (b"daemon\ndaemon\ndaemon's own\n", 1)
        with bob.open_port(id, int(bob.logs(id))) as channel:
            assert first_line(channel) == "hi"
        local.client.change_user("bob", unix_user="nobody")
        with pytest.raises(Forbidden, match="another Unix user"):
            bob.exec(id, "true")


def test_the_three_streams_are_carried_apart_and_exactly_with_the_exit_status(local, job):
    data = random.Random(1).randbytes(3 * MIB)
    script = r"cat; printf '\377\000\r\n' >&2; exit 7"
    with refab_process(local, "exec", job, "--", "sh", "-c", script) as process:
        assert process.communicate(data, timeout=60) == (data, b"\xff\x00\r\n")
    assert process.returncode == 7
    assert (local.client.logs(job), local.client.logs(job, stderr=True)) == (b"ready\n", b"")


@pytest.mark.parametrize(
    ("command", "status", "stderr"),
    [
        ("kill -KILL $$", 137, b""),
        ("kill -TERM 0", 143, b""),
        ("exec 0<&-; exit 4", 4, b""),
        (["absent"], 127, b"refab: cannot run absent (not found in its PATH)\n"),
        (["/"], 126, b"refab: cannot run / (Permission denied)\n"),
    ],
)
def test_a_command_that_fails_leaves_the_job_running(local, job, command, status, stderr):
    done = local.client.exec(job, command, input=bytes(MIB))
    assert (done.returncode, done.stderr) == (status, stderr)
    assert local.client.job(job).state == "running"


def test_a_shell_on_a_terminal_gets_keys_sizes_and_ctrl_c(local, job):
    with window_with(local, "exec", "--pty", job, "--", "env", "PS1=ready> ", "bash", "--norc") as window:
        window.expect("ready> ")
        window.type("unset HISTFILE; stty size\r")
        window.expect("31 101")
        window.resize(40, 120)
        window.type('until [ "$(stty size)" = "40 120" ]; do :; done; sh -c "echo si\'\'zed; exec sleep 600"\r')
        window.expect("sized\r\n")
        window.type("\x03")
        window.expect("ready> ")
        window.type("exit 5\r")
        assert window.process.wait(30) == 5
        assert window.is_as_it_was


def test_without_a_command_a_shell_reads_stdin(local, job):
    with refab_process(local, "exec", job) as process:
        assert process.communicate(b"echo $REFAB_JOB_ID", timeout=60)[0] == f"{job}\n".encode()


def test_a_command_ends_with_the_job_and_does_not_change_its_outcome(local, tmp_path):
    os.mkfifo(tmp_path / "go")
    script = "trap '' TERM HUP; (setsid sleep 600 & echo $! $$); exec sleep 600"
    with (
        running(local.client, "echo ready; cat go", folder=tmp_path) as id,
        local.client.open_exec(id, script) as channel,
    ):
        pids = first_line(channel).split()
        (tmp_path / "go").write_text("")
        assert local.await_state(id, "succeeded").exit_code == 0
        assert not any(psutil.pid_exists(int(pid)) for pid in pids)
        assert list(channel.output()) == []
        assert (channel.exit_code, channel.notice) == (137, "the command was killed, because the job has ended")
    with pytest.raises(Refused, match=r"not running \(it is succeeded\)"):
        local.client.exec(id, "true")


def test_what_a_command_leaves_behind_ends_with_it(local, job):
    assert not psutil.pid_exists(int(local.client.exec(job, "setsid sleep 600 & echo $!").stdout))


def test_an_interrupted_client_ends_its_command_without_ending_its_input(local, job, tmp_path):
    script = f"trap '' HUP; echo $$; cat; touch {tmp_path}/read-it-all"
    with refab_process(local, "exec", job, "--", "sh", "-c", script) as process:
        pid = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 130
        wait_for_end_of(pid)
    assert os.listdir(tmp_path) == []


def test_a_commands_memory_counts_for_the_job_but_only_the_command_is_killed_for_it(local):
    with running(local.client, memory="64M", on_memory_overuse="kill") as id:
        with local.client.open_exec(id, ["perl", "-e", "vec($x, 128 << 20, 8) = 1; sleep 600"]) as channel:
            list(channel.output())
        assert channel.notice == "the command was killed, because the job used more memory than it asked for"

        def takes_commands_again():
            try:
                return local.client.exec(id, "true")
            except Refused as error:
                assert "try again in a moment" in str(error)  # noqa: PT017

        wait_until(takes_commands_again, "a measurement without the command")
    assert local.await_state(id, "cancelled").peak_memory_bytes > 64 * MIB


def test_an_open_command_does_not_shield_a_job_that_is_too_large(local, tmp_path):
    os.mkfifo(tmp_path / "go")
    script = "echo ready; cat go; exec perl -e 'vec($x, 128 << 20, 8) = 1; sleep 600'"
    with (
        running(local.client, script, folder=tmp_path, memory="64M", on_memory_overuse="kill") as id,
        local.client.open_exec(id, "sleep 600"),
    ):
        (tmp_path / "go").write_text("")
        assert local.await_state(id, "failed").attempts[0].outcome == "memory-limit"


def test_repeated_requests_start_write_and_read_nothing_twice(local, job):
    call, opening = local.client._call, {"command": ["cat"], "key": "again"}
    first, second = (call(OpenedChannel, f"/jobs/{job}/exec", opening).id for _ in range(2))
    assert first == second
    for offset, data in ((0, b"ab"), (0, b"ab"), (1, b"bc")):
        written = call(Written, f"/channels/{first}", {"offset": offset, "data": base64.b64encode(data).decode()})
    assert written.offset == 3
    with pytest.raises(BadInput, match="has taken 3 bytes"):
        call(Written, f"/channels/{first}", {"offset": 5, "data": "eA=="})
    call(Written, f"/channels/{first}", {"offset": 3, "end": True})
    pieces = []
    while not (pieces and pieces[-1].ended):
        path = f"/channels/{first}?sequence={len(pieces)}"
        pieces.append(call(ChannelOutput, path))
        assert call(ChannelOutput, path) == pieces[-1]
    assert b"".join(piece.stdout for piece in pieces) == b"abc"
    with pytest.raises(BadInput, match="next read"):
        call(ChannelOutput, f"/channels/{first}?sequence=99")
    Channel(call, first).close()
    with pytest.raises(NotFound, match="has been closed"):
        call(ChannelOutput, path)
    with pytest.raises(BadInput, match="not a channel's id"):
        call(ChannelOutput, "/channels/1?sequence=0")


def test_a_command_that_nobody_reads_is_slowed_down(local, job):
    with local.client.open_exec(job, "echo $$; read go; exec cat /dev/zero") as channel:
        writer = psutil.Process(int(first_line(channel)))
        channel.write(b"\n")
        next(channel.output())
        wait_until(lambda: writer.status() == psutil.STATUS_SLEEPING, "the writer to be blocked")
        assert writer.io_counters().write_chars < 2 * MIB


# Who may


def test_only_the_owner_may_enter_and_not_even_an_operator(local, server):
    id, port = server
    local.client.add_user("olga", role="operator")
    olga = Client(local.client.url, local.client.create_token("olga").token, local.client.ca)
    for enter in (lambda: olga.exec(id, "true"), lambda: olga.open_port(id, port), lambda: olga.forward(id, port)):
        with pytest.raises(Forbidden, match="only its owner may enter it"):
            enter()
    with local.client.open_exec(id, "cat") as own:
        with Channel(olga._call, own.id) as borrowed, pytest.raises(NotFound):
            borrowed.write(b"olga's")
        own.write(b"own")
        assert first_line(own) == "own"


def test_a_revoked_token_ends_the_use_of_its_channels(local, job):
    token = local.client.create_token()
    with Client(local.client.url, token.token, local.client.ca).open_exec(job, "cat") as channel:
        assert channel.write(b"before")
        local.client.revoke_token(token.id)
        with pytest.raises(Refused, match="token"):
            channel.write(b"after")


def test_an_array_and_a_waiting_job_are_refused(local):
    array = local.client.submit("true", array="1-2", hold=True).id
    with pytest.raises(Refused, match="stands for several jobs"):
        local.client.exec(array, "true")
    with pytest.raises(Refused, match=r"not running \(it is held\)"):
        local.client.ports(f"{array}.1")


def test_a_workflows_node_and_an_arrays_job_can_be_entered_by_their_ids(local):
    workflow = Workflow("entered")
    workflow.add("only", "sleep 600")
    ids = local.client.submit_workflow(workflow).id, local.client.submit("sleep 600", array="3").id
    for id in (local.client.jobs(ids[0])[0].id, f"{ids[1]}.3"):
        job = local.await_state(id, "running")
        assert local.client.exec(id, "echo $REFAB_JOB_ID").stdout == f"{job.current_job or id}\n".encode()
        local.client.cancel(id.partition(".")[0])


def test_a_docker_container_and_a_suspended_job_are_refused(local):
    with running(local.client, container="image") as id:
        for enter in (lambda: local.client.exec(id, "true"), lambda: local.client.ports(id)):
            with pytest.raises(Refused, match="Docker or Podman"):
                enter()
    script = "echo ready; exec perl -e 'vec($x, 128 << 20, 8) = 1; sleep 600'"
    with running(local.client, script, memory="64M", on_memory_overuse="suspend") as id:
        wait_until(lambda: "suspended" in local.client.why(id).message, "the job to be suspended")
        with pytest.raises(Refused, match="suspended for using too much memory"):
            local.client.exec(id, "true")


def test_traffic_is_not_readable_on_the_bus_and_is_not_stored(local, job):
    secret = b"a-password-" * 3

    async def overhear():
        async with await connect(bus_settings(HomePaths(local.home)), "test") as service:
            everything = await service.subscribe(">")
            await service.flush()
            done = await asyncio.to_thread(local.client.exec, job, f"cat # {secret.decode()}", secret)
            assert done.stdout == secret
            await service.flush()
            return [await everything.next_msg() for _ in range(everything.pending_msgs)]

    messages = asyncio.run(overhear())
    encrypted = [
        base64.urlsafe_b64decode(json.loads(one.data)["data"]) for one in messages if "encrypted" in one.subject
    ]
    replies = [base64.urlsafe_b64decode(one.data[9:-2]) for one in messages if one.data.startswith(b'{"data":"')]
    assert min(len(encrypted), len(replies)) >= 4
    stored = [path.read_bytes() for path in local.home.rglob("*") if path.is_file()]
    for data in (*(one.data for one in messages), *encrypted, *replies, *stored):
        assert secret not in data
        assert base64.urlsafe_b64encode(secret) not in data


# refab forward


def test_a_websocket_server_is_reached_on_loopback_until_its_job_ends(local):
    with (
        serving(local.client, script=WEBSOCKET_SERVER) as (id, port),
        refab_process(local, "forward", id, f"{(local_port := free_port())}:{port}") as process,
    ):
        assert process.stdout.readline().startswith(f"127.0.0.1:{local_port} leads to port {port}".encode())
        listeners = [one.laddr for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"]
        assert listeners == [("127.0.0.1", local_port)]
        with connect_websocket(f"ws://127.0.0.1:{local_port}", proxy=None) as websocket:
            for message in ("hello", b"x" * 900_000):
                websocket.send(message)
                assert websocket.recv(60) == message.upper()
        local.client.cancel(id)
        assert process.wait(30) == 0
        assert f"job {id} no longer runs".encode() in process.stderr.read()


def test_many_connections_at_once_and_a_large_one_keep_their_bytes(local, server):
    messages = [random.Random(n).randbytes(20_000 if n else 12 * MIB) for n in range(30)]
    with local.client.forward(*server) as forward, ThreadPoolExecutor(len(messages)) as pool:
        assert list(pool.map(lambda data: exchange(forward.port, b"e" + data), messages)) == messages


def test_each_direction_can_be_closed_first(local):
    with serving(local.client) as (id, port), local.client.forward(id, port) as forward:
        assert exchange(forward.port, b"habc") == hashlib.sha256(b"abc").digest()
        with dial(forward.port) as connection:
            connection.sendall(b"s")
            assert connection.recv(1) == b""
            connection.sendall(b"still heard")
        wait_until(lambda: b"still heard" in local.client.logs(id), "the job to print what it was sent")


def test_a_reset_is_passed_on_as_a_reset(local, server):
    errors = []
    with local.client.forward(*server, on_error=errors.append) as forward, dial(forward.port) as connection:
        connection.sendall(b"r")
        with pytest.raises(ConnectionResetError):
            connection.recv(1)
    assert "broken off the connection" in str(errors[0])


def has_ipv6():
    return any(one.address == "::1" for one in psutil.net_if_addrs()["lo"])


@pytest.mark.parametrize("host", ["127.0.0.2", "::1", "::ffff:127.0.0.1"])
def test_a_port_is_reached_at_the_address_on_which_the_job_listens(local, host):
    if ":" in host and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    with serving(local.client, host) as (id, port), local.client.forward(id, port) as forward:
        assert exchange(forward.port, b"ehi") == b"hi"


def test_only_a_port_of_the_job_itself_can_be_reached(local, job, server):
    id, port = server
    with socket.create_server(("127.0.0.1", 0)) as outside:
        for foreign in (port, outside.getsockname()[1]):
            with pytest.raises(Refused, match=f"job {job} does not listen on port {foreign}"):
                local.client.open_port(job, foreign)
    refused = local.refab("forward", id, "0:1", check=False)
    assert refused.returncode == 1
    assert refused.stderr == f"error: job {id} does not listen on port 1; it listens on {port}\n"
    with pytest.raises(Refused, match="choose another local port"):
        local.client.forward(id, port, port)
    with pytest.raises(BadInput, match="from 1 to 65535"):
        local.client.forward(id, 70_000)


def test_the_port_is_checked_at_each_connection(local, job):
    errors = []
    with local.client.open_exec(job, [sys.executable, "-c", SERVER, "127.0.0.1"]) as channel:
        port = int(first_line(channel))
        with local.client.forward(job, port, on_error=errors.append) as forward:
            assert exchange(forward.port, b"q") == b"x" * 300_000
            list(channel.output())
            with socket.create_server(("127.0.0.1", port)), pytest.raises(ConnectionResetError):
                dial(forward.port).recv(1)
    assert [str(error) for error in errors] == [f"job {job} does not listen on port {port}"]


def test_a_port_that_the_job_shares_with_another_process_is_refused(local, job):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as outside:
        port = outside.getsockname()[1]
        script = f"import socket; s = socket.create_server(('127.0.0.1', {port}), reuse_port=True); print(); input()"
        with local.client.open_exec(job, [sys.executable, "-uc", script]) as channel:
            first_line(channel)
            with pytest.raises(Refused, match="a process outside the job listens on it too"):
                local.client.open_port(job, port)
