"""A real worker's terminals and devices, as jobs meet them."""

import asyncio

import nats
import psutil
import pytest

from refab_common.contracts.jobs import JobSpec, Terminal
from refab_common.contracts.requests import ReadTerminal, WriteTerminal
from refab_common.errors import BadInput, Unreachable
from refab_common.runtime.requests import ask
from support.cluster import LocalCluster
from support.waiting import wait_until

CLUSTER = "nodes: [{name: n1, cpus: 4, memory: 4G}]"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("home"), CLUSTER, {"REFAB_STOP_GRACE": "10m"}) as cluster:
        yield cluster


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
