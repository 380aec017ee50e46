"""Enrolling and removing hosts and observers, in a live cluster that uses TLS."""

import asyncio
import os
import shutil
import stat
import subprocess
import sys
import time
from contextlib import aclosing, contextmanager, suppress

import psutil
import pytest
import trustme
from nats.aio.client import RawCredentials

from refab import Client
from refab_common.bus.connection import connect
from refab_common.bus.credentials import Credential, Key, claims_of
from refab_common.bus.join_tokens import JoinTokenClaims, signing_secret
from refab_common.bus.wire import Numbering
from refab_common.contracts import events
from refab_common.errors import BadInput, NotFound, Refused
from refab_gateway.auth.hosts import Hosts
from refab_gateway.storage.database import GatewayDatabase
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import ClusterIdentity, bus_settings
from support.bus import await_reload, is_let_in, issue, names_shown
from support.cluster import LocalCluster
from support.waiting import wait_until


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("hosts"), trustme.CA()
    tls = issue(authority, folder)
    variables = {f"REFAB_TLS_{part.upper()}": str(path) for part, path in tls._asdict().items()}
    variables["REFAB_LOG_RETENTION"] = "4s"  # The supervisor looks at the certificate whenever it sweeps.
    with LocalCluster(folder / "home", "nodes: [{name: head, cpus: 1, taints: [head]}]", variables) as cluster:
        cluster.authority, cluster.tls, cluster.bus = authority, tls, bus_settings(HomePaths(cluster.home))
        yield cluster


def holding(local, text):
    (path := local.home.parent / f"{os.urandom(4).hex()}.creds").write_text(text)
    return local.bus.model_copy(update={"nats_credentials": path})


def join(local, token, node, key=None):
    key = key or Key.make()
    joined = Client(local.client.url, token, str(local.tls.ca)).join(node, key.public, key.sign(token.encode()).hex())
    assert joined.bus_urls == (local.bus.nats_url,)
    return holding(local, Credential(joined.jwt, key).text)


@contextmanager
def worker(home, *options, **variables):
    own = {"REFAB_HOME": str(home), "REFAB_ALLOW_ROOT_JOBS": "true", "REFAB_STOP_GRACE": "1s"}
    command = [sys.executable, "-m", "refab_cli", "worker", *options]
    with subprocess.Popen(command, env=os.environ | own | variables, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def states(local):
    return {node.name: node.state for node in local.client.nodes()}


def test_a_host_joins_once_starts_again_without_a_token_and_is_cut_off_when_removed(local, tmp_path):
    given = {"REFAB_JOIN_TOKEN": local.client.join_token().token, "REFAB_TLS_CA": str(local.tls.ca)}
    with worker(tmp_path, "--join", local.client.url, "--node", "Lab.1", **given):
        wait_until(lambda: states(local).get("Lab.1") == "ready", "the host")
    credential = tmp_path / "enrolled/worker.Lab.1/bus.creds"
    assert stat.S_IMODE(credential.stat().st_mode) == 0o600

    with worker(tmp_path) as again:
        job = local.client.submit(["sh", "-c", f"echo $$ >{tmp_path}/pid; exec sleep 600"]).id
        pid = int(wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), "the job"))
        local.await_state(job, "running")
        local.refab("nodes", "remove", "Lab.1")

        assert not is_let_in(local.bus.model_copy(update={"nats_credentials": credential}))
        assert list(states(local)) == ["head"]
        assert "refab nodes join-token" in again.communicate(timeout=90)[1].splitlines()[-1]
        assert (again.returncode, psutil.pid_exists(pid)) == (1, False)
    assert [attempt.outcome for attempt in local.await_state(job, "pending").attempts] == ["lost"]
    local.client.cancel(job)
    with pytest.raises(NotFound, match=r"no node Lab\.1"):
        local.client.remove_node("Lab.1")


def test_a_name_belongs_to_its_host_until_it_is_removed(local):
    token, key = local.client.join_token(hosts=3).token, Key.make()
    first = join(local, token, "a", key)
    assert is_let_in(join(local, token, "a", key))
    for name, refusal, offered in (("a", "another host", None), ("head", "another host", None), ("b", "key is", key)):
        with pytest.raises(Refused, match=refusal):
            join(local, token, name, offered)

    local.client.remove_node("a")

    with pytest.raises(Refused, match="was removed"):
        join(local, token, "b")
    assert is_let_in(join(local, local.client.join_token().token, "a", key))
    assert not is_let_in(first)


def test_a_join_token_enrols_so_many_hosts_for_so_long_and_opens_nothing_else(local):
    token, key = local.client.join_token("5m", hosts=2).token, Key.make()
    guest = Client(local.client.url, token, str(local.tls.ca))
    with pytest.raises(Refused, match="token"):
        guest.status()
    with pytest.raises(BadInput, match="proof"):
        guest.join("c", Key.make().public, key.sign(token.encode()).hex())
    host = join(local, token, "c", key)
    side = join(local, local.client.join_token(submit_side=True).token, "side")
    assert [Credential.read(one.nats_credentials).role for one in (host, side)] == ["worker", "submit-side"]
    join(local, token, "d")

    secret, later = signing_secret(local.bus), int(time.time()) + 600
    refusals = {
        token: "is spent",
        token.replace(".2.", ".3."): "not a join token",
        JoinTokenClaims(later - 601).token(secret): "has expired",
        JoinTokenClaims(later, "gone-abcdef-1").token(secret): "no longer wanted",
        JoinTokenClaims(later).token(signing_secret(host)): "not a join token",
        local.client.token: "not a join token",
    }
    for tried, refusal in refusals.items():
        with pytest.raises(Refused, match=refusal):
            join(local, tried, "e")


def test_a_host_is_not_believed_about_another_node_or_as_a_service(local):
    host = join(local, local.client.join_token().token, "odd")
    (changed,) = [one for one in local.client.events(types="node-changed") if one["data"]["node"]["name"] == "head"]
    head = events.NodeChanged.model_validate(changed["data"]).node
    leaving = events.NodeLeaving(node="head", worker=head.worker)
    own = events.NodeReported(node=head.model_copy(update={"name": "odd", "worker": "a"}))

    async def publish():
        async with await connect(host, "test") as client:
            for source, sent in (("worker:head/a", [leaving]), ("worker:odd/a", [leaving, own])):
                for packet in Numbering(source).pack(time.time(), [(event, "") for event in sent]):
                    subject = packet.subject.replace("worker:head", "worker:odd")
                    await client.jetstream(timeout=60).publish(subject, packet.data, headers=packet.headers(source, 0))

    asyncio.run(publish())

    assert wait_until(lambda: "odd" in states(local) and states(local), "its own report")["head"] == "ready"
    assert "worker:head/a" not in {event["source"] for event in local.client.events(types="node-leaving")}
    local.client.remove_node("odd")


def test_an_observer_is_listed_until_it_is_removed(local):
    observer = holding(local, local.client.add_observer("audit", "1h").credential)
    assert is_let_in(observer)
    assert [(one.name, round(one.expires_at - one.created_at, -1)) for one in local.client.observers()] == [
        ("audit", 3600)
    ]
    with pytest.raises(Refused, match="an observer audit already"):
        local.client.add_observer("audit")

    local.client.remove_observer("audit")

    assert (is_let_in(observer), local.client.observers()) == (False, [])


def test_a_revocation_is_not_undone_by_an_earlier_one_that_is_slow(nats_server, tmp_path, monkeypatch):
    database = GatewayDatabase(None, tmp_path)
    hosts, later = Hosts(database, nats_server.settings(), nats_server.secrets.issuer_file), []
    settings = nats_server.settings(nats_credentials=nats_server.secrets.write_worker("b"))
    assert is_let_in(settings)

    async def slow_at_first(*arguments, **options):
        if not later:
            later.append(asyncio.create_task(hosts.revoke("worker", "b")))
            await asyncio.wait(later, timeout=0.2)  # Its chance to overtake.
        return await connect(*arguments, **options)

    async def steps():
        await database.prepare()
        await hosts.revoke("worker", "a")
        await later[0]
        await database.aclose()

    monkeypatch.setattr("refab_gateway.auth.hosts.connect", slow_at_first)
    asyncio.run(steps())
    assert not is_let_in(settings)


def test_a_gateway_that_starts_gives_the_account_a_later_date_since_its_permissions_may_be_new(nats_server, tmp_path):
    dates = []

    async def start_gateway():
        async with aclosing(GatewayDatabase(None, tmp_path)) as database:
            await database.prepare()
            hosts = Hosts(database, nats_server.settings(), nats_server.secrets.issuer_file)
            system = RawCredentials(hosts.issuer.system_credential().text)
            async with await connect(nats_server.settings(), "test", user_credentials=system) as bus:
                watching = asyncio.create_task(hosts.watch(bus, ask=None))
                await asyncio.to_thread(wait_until, lambda: hosts._has_told_bus, "the bus to be told")
                watching.cancel()
                stored = await bus.request(f"$SYS.REQ.ACCOUNT.{hosts.issuer.account.public}.CLAIMS.LOOKUP", b"", 60)
                dates.append(claims_of(stored.data.decode())["iat"])

    asyncio.run(start_gateway())
    asyncio.run(start_gateway())
    assert dates[0] < dates[1]


def test_a_revocation_outlasts_a_renewed_certificate_and_the_loss_of_the_buss_store(local):
    host, server = join(local, local.client.join_token().token, "stolen"), local.pid("nats")
    local.client.remove_node("stolen")

    issue(local.authority, local.home.parent, "renewed")
    await_reload(HomePaths(local.home).log("nats"))
    assert "renewed" in names_shown(ClusterIdentity.load(HomePaths(local.home)).nats_port, local.tls)
    assert (local.pid("nats"), is_let_in(host)) == (server, False)

    shutil.rmtree(local.home / "data/nats/accounts")
    local.kill("nats")

    def is_refused():
        with suppress(ConnectionError):
            return not is_let_in(host)

    wait_until(is_refused, "the gateway to tell the new server")
    assert is_let_in(local.bus)


def test_a_worker_that_was_set_up_with_the_cluster_can_be_removed_too(local):
    path = HomePaths(local.home).bus_secrets / "worker.head.creds"
    wait_until(lambda: is_let_in(local.bus) and states(local), "the cluster")

    local.client.remove_node("head")

    assert not is_let_in(local.bus.model_copy(update={"nats_credentials": path}))
    assert "head" not in states(local)
