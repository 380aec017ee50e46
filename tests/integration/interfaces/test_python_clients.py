"""`AsyncClient`, the tables of jobs and the helpers inside a job, on one real cluster with TLS."""

import asyncio
import gzip
import inspect
import os
import pwd
import subprocess
import sys
import threading
from contextlib import aclosing
from urllib.parse import urlsplit

import psutil
import pytest
import trustme
import uvloop

from refab import AsyncClient, BadInput, Client, NotFound, RefabError, Unreachable
from refab_ops.local_cluster.ports import free_port
from support.bus import issue
from support.cluster import LocalCluster

CLUSTER = """
nodes: [{name: n1, cpus: 8, memory: 8G, devices: [{name: fpga0, driver: emulated, type: emu, load_time: 10ms}]}]
images: [{name: mixed, type: emu, functions: {gzip: 1, sha256: 2}}]
"""
USER_CONNECTIONS = 600
UNTIL_GO = "until test -e go; do sleep 0.05; done"

on_both_loops = pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python-clients")
    tls = issue(trustme.CA(), folder)
    variables = {f"REFAB_TLS_{part.upper()}": str(path) for part, path in tls._asdict().items()}
    variables["REFAB_USER_CONNECTIONS"] = str(USER_CONNECTIONS)
    with LocalCluster(folder / "home", CLUSTER, variables) as cluster:
        yield cluster


def with_client(local, steps, run_loop=asyncio.run, **options):
    async def main():
        async with AsyncClient(local.client.url, local.client.token, local.client.ca, **options) as client:
            return await asyncio.wait_for(steps(client), 120)

    return run_loop(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def connections_to(local):
    """The local addresses of this process's connections to the gateway."""
    port = urlsplit(local.client.url).port
    return {one.laddr for one in psutil.Process().net_connections("tcp") if one.raddr and one.raddr.port == port}


def test_its_methods_take_the_arguments_of_the_blocking_client():
    for name in ("submit", "run", "wait", "job", "jobs", "why", "cancel", "logs", "stream_logs", "events"):
        ours, theirs = (inspect.signature(getattr(kind, name)).parameters for kind in (AsyncClient, Client))
        assert list(ours.values()) == list(theirs.values()), name


@on_both_loops
def test_it_gives_what_the_blocking_client_gives_and_starts_no_thread(local, run_loop, tmp_path, monkeypatch):
    (tmp_path / "input").write_bytes(content := os.urandom(1 << 20))
    blocking = local.client
    monkeypatch.setattr(threading.Thread, "start", lambda thread: pytest.fail(f"{thread} was started"))

    async def steps(client):
        options = {"folder": tmp_path, "sandbox": True, "input": "input", "retries": 1, "memory": "auto"}
        submitted = await client.submit("cat input; echo oh >&2; exit 3", name="a b&c/d%", **options)
        assert (await client.wait(submitted)).jobs["failed"] == 1
        assert await client.logs(submitted) == content * 2
        assert await client.logs(submitted, True, label=True) == blocking.logs(submitted, True, label=True)
        assert (await client.job(submitted)).exit_code == 3
        assert (await client.jobs(name="a b&c/d%"))[-1].id == submitted.id
        assert await client.why(submitted) == blocking.why(submitted)
        types = ["job-submitted", "job-started"]
        events = [event async for event in client.events(job=submitted, types=types)]
        assert events == list(blocking.events(job=submitted, types=types)) != []
        assert (await client.run("exit $REFAB_ARRAY_INDEX", array="0-2")).counts["failed"] == 2
        assert (await client.wait([])).settled

    with_client(local, steps, run_loop)


@on_both_loops
def test_its_errors_are_those_of_the_blocking_client(local, run_loop, monkeypatch):
    monkeypatch.setattr("refab.transport.FIRST_CONTACT_SECONDS", 0.5)
    url, token, ca = local.client.url, local.client.token, local.client.ca
    cases = [
        ((url, token, ca), NotFound, "999999"),
        ((url, "wrong", ca), RefabError, "token"),
        ((url, token), RefabError, "is not trusted"),
        ((f"http://127.0.0.1:{free_port()}", token), Unreachable, "does not answer"),
    ]

    async def look_up(arguments):
        async with AsyncClient(*arguments) as client:
            await client.job("999999")

    for arguments, kind, words in cases:
        with pytest.raises(kind, match=words) as blocking:
            Client(*arguments).job("999999")
        with pytest.raises(kind) as asynchronous:
            run_loop(look_up(arguments))
        assert (asynchronous.type, str(asynchronous.value)) == (blocking.type, str(blocking.value))


def test_bad_options_and_a_closed_client_are_refused(local):
    async def steps(client):
        with pytest.raises(TypeError, match=r"AsyncClient\.submit.*'memroy'"):
            await client.submit("true", memroy="1G")
        with pytest.raises(BadInput, match="lots"):
            await client.run("true", memory="lots")
        job = await client.submit("true", begin="+1h")
        waiting = asyncio.create_task(client.wait(job))
        await client.job(job)
        await client.close()
        with pytest.raises(RefabError, match="is closed"):
            await waiting

    with_client(local, steps)


@on_both_loops
@pytest.mark.parametrize("method", ["wait", "stream_logs", "events"])
def test_a_cancelled_call_closes_its_connection_and_leaves_the_client_usable(local, run_loop, method):
    job = local.client.submit("true", begin="+1h")

    async def steps(client):
        before = connections_to(local)
        calls = {
            "wait": lambda: client.wait(job),
            "stream_logs": lambda: anext(client.stream_logs(job, follow=True)),
            "events": lambda: anext(client.events(job=job, types="job-started", follow=True)),
        }
        task = asyncio.ensure_future(calls[method]())
        await until(lambda: connections_to(local) - before)
        opened = connections_to(local) - before
        assert (await client.job(job)).state == "pending"
        assert task.cancel()
        await until(lambda: task.cancelled() and not opened & connections_to(local))
        await client.cancel(job)
        assert (await client.wait(job)).jobs["cancelled"] == 1

    with_client(local, steps, run_loop, max_wait_connections=1)


def lose_first_reply(client):
    """Returns an event that is set when the first request has been answered. Its caller never gets that answer."""
    send = client._transport.call
    answered = asyncio.Event()

    async def send_and_hang(request):
        client._transport.call = send
        await send(request)
        answered.set()
        await asyncio.Future()

    client._transport.call = send_and_hang
    return answered


def test_a_cancelled_submit_is_safe_to_repeat_with_its_key(local):
    async def steps(client):
        answered = lose_first_reply(client)
        task = asyncio.create_task(client.submit("true", name="repeated", key="one"))
        await answered.wait()
        task.cancel()
        again = await client.submit("true", name="repeated", key="one")
        assert [job.id for job in await client.jobs(name="repeated")] == [again.id]

    with_client(local, steps)


@pytest.mark.parametrize("knows_id", [True, False])
def test_a_cancelled_run_cancels_its_job(local, knows_id):
    name = f"abandoned-{knows_id}"

    async def steps(client):
        if not knows_id:
            lose_first_reply(client)
        task = asyncio.create_task(client.run("sleep 600", name=name))
        await until(lambda: local.client.jobs(name=name, state="running"))
        task.cancel()
        await until(task.cancelled)
        assert (await client.wait(await client.jobs(name=name))).jobs["cancelled"] == 1

    with_client(local, steps)


def test_a_thousand_waits_leave_the_user_free_connections(local, caplog):
    job = local.client.submit("true", begin="+1h")

    async def steps(client):
        before = connections_to(local)
        waits = asyncio.gather(*(client.wait(job) for _ in range(1000)))
        await until(lambda: len(connections_to(local) - before) >= 500)
        assert not (await client.wait(job, timeout=0.1)).settled
        assert len(connections_to(local) - before) < USER_CONNECTIONS
        await client.cancel(job)
        assert [progress.jobs["cancelled"] for progress in await waits] == [1] * 1000

    with_client(local, steps)
    assert "waiting for the gateway" not in caplog.text


def test_a_wait_without_a_connection_of_its_own_still_sees_its_job_end(local):
    async def steps(client):
        endless = asyncio.create_task(client.wait(await client.submit("true", begin="+1h")))
        assert (await client.run("true")).state == "succeeded"
        assert endless.cancel()

    with_client(local, steps, max_wait_connections=1)


def test_waits_and_streams_go_on_after_the_gateway_restarts(local, tmp_path):
    async def steps(client):
        job = await client.submit(f"echo one; {UNTIL_GO}; echo two", folder=tmp_path)
        waiting = asyncio.create_task(client.wait(job))
        output = client.stream_logs(job, follow=True)
        async with aclosing(client.events(job=job, follow=True)) as events:
            seen = [await anext(events)]
            assert await anext(output) == b"one\n"
            local.kill("gateway")
            (tmp_path / "go").touch()
            assert (await waiting).jobs["succeeded"] == 1
            assert b"".join([chunk async for chunk in output]) == b"two\n"
            stored = [event["id"] async for event in client.events(job=job)]
            while len(seen) < len(stored):
                seen.append(await anext(events))
        assert [event["id"] for event in seen] == stored

    with_client(local, steps)


def test_inside_a_job_it_uses_the_jobs_token(local):
    program = (
        "import asyncio, refab\n"
        "async def main():\n"
        "    async with refab.AsyncClient() as client:\n"
        "        print((await client.run('true')).owner)\n"
        "asyncio.run(main())"
    )
    local.client.add_user("ada", unix_user=pwd.getpwuid(os.getuid()).pw_name)
    ada = Client(local.client.url, local.client.create_token("ada").token, local.client.ca)
    job = ada.run([sys.executable, "-c", program], env={"REFAB_HOME": "/nonexistent"})
    assert ada.logs(job) == b"ada\n", ada.logs(job, stderr=True)


def test_the_blocking_client_does_not_import_asynchronous_http():
    program = "import sys; from refab import Client; print('aiohttp' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"


def test_active_since_leaves_out_the_jobs_that_had_ended(local):
    local.client.run("true", name="active")
    held = local.client.submit("true", name="active", hold=True)
    assert len(local.client.jobs(name="active", active_since="1h")) == 2
    assert [job["id"] for job in local.json("jobs", "--name", "active", "--active-since", "2100-01-01")] == [held.id]


def test_a_list_of_jobs_is_a_list_that_shows_as_a_table(local):
    array = local.client.submit(["echo", "<script>"], name="<b>&", array="1-60", hold=True)
    jobs = local.client.jobs(array)
    assert isinstance(jobs, list)
    assert "60 jobs: 60 held. Only the last 50 of 60 rows are shown." in jobs._repr_html_()
    assert jobs[:2]._repr_html_().count("&lt;b&gt;&amp;") == 2
    page = local.client.job(array)._repr_html_()
    assert "60 held" in page
    assert "&lt;script&gt;" in page
    assert "<b>" not in page


def test_a_job_sends_a_large_input_through_its_functions(local, tmp_path):
    (tmp_path / "data").write_bytes(data := os.urandom(8 << 20))
    program = (
        "import pathlib, refab\n"
        "pathlib.Path('data.gz').write_bytes(refab.call_function('gzip', pathlib.Path('data').read_bytes()))\n"
        "print(sorted((one.device, one.function, len(one.call(b''))) for one in refab.job_devices()))"
    )
    job = local.client.run([sys.executable, "-c", program], function=["gzip", "sha256:2"], folder=tmp_path)
    assert local.client.logs(job) == b"[('fpga0', 'gzip', 20), ('fpga0', 'sha256', 64), ('fpga0', 'sha256', 64)]\n"
    assert gzip.decompress((tmp_path / "data.gz").read_bytes()) == data
