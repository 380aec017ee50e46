"""The audit log of a real cluster, and what a restore does to it and to access that was taken away."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

from refab import Client, ImageConfig, NotFound, Refused
from refab_common.bus.credentials import Credential, Key
from refab_common.contracts.api.audit import AuditPage
from refab_common.contracts.base import Done
from refab_common.errors import BadInput, Forbidden, Unreachable
from refab_gateway.audit.entries import new_entry, store_entries
from refab_gateway.storage import bus_keys, tables
from refab_gateway.storage.database import GatewayDatabase
from refab_ops.backup.revocations import ReplacedAccess, keep_revocations
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.identity import bus_settings
from support.bus import is_let_in
from support.cluster import LocalCluster
from support.waiting import wait_until

NODES = "nodes: [{name: n1, cpus: 4}]"


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("audit"), NODES) as cluster:
        cluster.ada = new_user(cluster, "ada")
        yield cluster


def new_user(local, name, **options):
    local.client.add_user(name, **options)
    return Client(local.client.url, local.client.create_token(name).token)


def join(local, node, token=None):
    """Returns the host's credential for the bus."""
    key = Key.make()
    token = token or local.client.join_token().token
    joined = Client(local.client.url, token).join(node, key.public, key.sign(token.encode()).hex())
    return Credential(joined.jwt, key).text


def since(local, moment, **filters):
    found = local.client.audit(since=moment, **filters)
    return [(one.user, one.action, one.target, one.outcome) for one in found if one.action != "sign-in"]


def test_changes_are_recorded_with_who_made_them_and_without_secrets(local):
    client = local.client
    start = time.time()
    client.add_user("bea")
    token = client.create_token("bea", note="laptop")
    join_token = client.join_token().token
    join(local, "lab", join_token)
    observer = client.add_observer("watcher")
    local.refab("nodes", "cordon", "n1")
    local.refab("nodes", "uncordon", "n1")
    client.add_image(ImageConfig(name="crc", type="emulated", functions={"crc": 1}))
    client.change_image("crc", "remove")
    local.refab("namespaces", "set", "optics", "--max-time", "1h")
    client.add_reservation("night", start="+1h", duration="1h", nodes="n1")
    client.remove_reservation("night")
    with pytest.raises(NotFound):
        client._call(Done, f"/tokens/{token.token}/revoke", {})

    me = client.whoami().user.name
    assert since(local, start) == [
        (me, "user.add", "bea", "done"),
        (me, "token.create", token.id, "done"),
        (me, "join-token.create", None, "done"),
        (None, "node.join", "lab", "done"),
        (me, "observer.add", "watcher", "done"),
        *[(me, "node.change", "n1", "done")] * 2,
        (me, "image.add", "crc", "done"),
        (me, "image.remove", "crc", "done"),
        (me, "namespace.set", "optics", "done"),
        (me, "reservation.add", "night", "done"),
        (me, "reservation.remove", "night", "done"),
        (me, "token.revoke", f"refab_{token.id}_[secret]", "refused"),
    ]
    (limits,) = client.audit(action="namespace", target="optics")
    assert (list(limits.details.values()), limits.credential, limits.address) == ([3600], "REFAB_TOKEN", "127.0.0.1")
    everything = local.refab("audit", "--json", "--limit", "0").stdout
    for secret in (token.token[-48:], join_token[-32:], client.token, *observer.credential.split("\n")[1:2]):
        assert secret not in everything


def test_a_sign_in_is_recorded_once_and_wrong_tokens_are_counted(local):
    start = time.time()
    cy = new_user(local, "cy")
    for _ in range(3):
        token = cy.whoami().token
        with pytest.raises(Refused):
            Client(local.client.url, "refab_0123456789ab_guess").whoami()

    found = local.client.audit(action="sign-in", since=start)
    assert [(one.user, one.credential) for one in found if one.outcome == "done"] == [("cy", f"token {token.id}")]
    assert [one.target for one in found if one.outcome == "refused" for _ in range(one.count)] == ["0123456789ab"] * 3


def test_only_changes_to_the_jobs_of_others_are_recorded(local):
    client, ada = local.client, local.ada
    start = time.time()
    own = client.submit(["true"], hold=True).id
    ids = [ada.submit(["true"], hold=True, name="sweep").id for _ in range(4)]
    client.update(own, priority=1)
    client.cancel(own)
    ada.cancel(ids[0])
    assert since(local, start) == []

    client.update(ids[1], priority=5)
    me = client.whoami().user.name
    # The route ignores a `user` in the body, and so must the log.
    client._transport.call("POST", f"/jobs/{ids[1]}/cancel", json.dumps({"user": me}).encode(), retry_timeout=0)
    local.refab("cancel", "--user", "ada", "--name", "sweep")

    assert [(one.action, one.target, one.details) for one in client.audit(action="job", since=start)] == [
        ("job.update", ids[1], {"changes": {"priority": 5}, "waiting_only": False, "owner": "ada", "jobs": 1}),
        ("job.cancel", ids[1], {"owner": "ada", "jobs": 1}),
        ("job.cancel", None, {"user": "ada", "name": "sweep", "jobs": 2}),
    ]


def test_refused_tries_are_recorded(local):
    client, ada = local.client, local.ada
    theirs = client.submit(["true"], hold=True).id
    hers = ada.submit(["true"], hold=True).id
    start = time.time()
    tries = [
        lambda: ada.cancel(theirs),
        lambda: ada.change_user("ada", role="operator"),
        ada.audit,
        lambda: client._call(Done, f"/jobs/{hers}/exec", {"command": ["cat", "a-password"]}),
    ]
    for attempt in tries:
        with pytest.raises(Forbidden):
            attempt()

    assert since(local, start) == [
        ("ada", "job.cancel", theirs, "refused"),
        ("ada", "user.change", "ada", "refused"),
        ("ada", "request", None, "refused"),
        (client.whoami().user.name, "job.exec", hers, "refused"),
    ]
    shown = local.refab("audit", "--outcome", "refused").stdout
    assert "that takes the role operator" in shown
    assert "GET /audit" in shown
    assert "a-password" not in shown


def test_the_command_filters_and_limits(local):
    for name in ("p", "q", "r"):
        local.client.add_user(f"filtered-{name}")

    latest = local.refab("audit", "--action", "user.add", "--limit", "2", "--json")
    assert [one["target"] for one in json.loads(latest.stdout)] == ["filtered-q", "filtered-r"]
    assert "There are earlier entries" in latest.stderr
    assert local.json("audit", "--user", "nobody") == local.json("audit", "--until", "1d") == []
    assert [one["action"] for one in local.json("audit", "--action", "gateway")] == ["gateway.start"]
    paged = [one for page in local.client._pages(AuditPage, "/audit", limit=2) for one in page.entries]
    assert paged[::-1] == local.client.audit()
    with pytest.raises(BadInput, match="outcome"):
        local.client.audit(outcome="maybe")


@pytest.mark.heavy
def test_a_change_that_a_crash_cuts_short_stays_in_the_log(local):
    impatient = Client(local.client.url, local.client.token)
    with ThreadPoolExecutor() as pool, local.frozen("inventory"):
        asked = pool.submit(impatient._call, Done, "/nodes/n1", {"labels": {"cut": "short"}}, 0)
        wait_until(lambda: local.client.audit(action="node.change", outcome="unknown"), "the entry")
        local.kill("gateway")
        assert isinstance(asked.exception(), Unreachable)

    assert local.client.audit(outcome="unknown")[0].details == {"labels": {"cut": "short"}}


def may_use_bus(local, credential):
    (path := local.home / "tried.creds").write_text(credential)
    return is_let_in(bus_settings(HomePaths(local.home)).model_copy(update={"nats_credentials": path}))


@pytest.mark.heavy
def test_a_restore_keeps_access_revoked_or_says_that_it_cannot_know(tmp_path, database_url):
    file = tmp_path / "backup"
    with LocalCluster(tmp_path / "home", NODES, {"REFAB_DATABASE_URL": database_url}) as local:
        client = local.client
        tokens = {name: new_user(local, name, role="operator").token for name in ("kept", "leaked", "gone", "lowered")}
        client.change_user("lowered", namespaces=["default", "optics"])
        join_token = client.join_token(hosts=5).token
        hosts = {"lab": join(local, "lab", join_token), "stays": join(local, "stays")}
        local.refab("backup", file)
        hosts["later"] = join(local, "later")
        hosts["new"] = join(local, "new")
        hosts["watcher"] = client.add_observer("watcher").credential
        changes = [
            lambda: client.revoke_token(tokens["leaked"]),
            lambda: client.remove_user("gone"),
            lambda: client.change_user("lowered", role="viewer", namespaces="optics"),
            lambda: client.remove_node("lab"),
            lambda: client.remove_node("later"),
        ]
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(lambda change: change(), changes))
        before = client.audit()
        local.refab("down")

        first = local.refab("restore", file, "--force")
        again = local.refab("restore", file, "--force")
        local.up()

        for restored in (first, again):
            assert f"token {tokens['leaked'].split('_')[1]} of leaked stays revoked" in restored.stdout
            for line in ("user gone stays removed", "host lab stays removed", "role viewer, and not operator"):
                assert line in restored.stdout
            for who in ("host new", "observer watcher"):
                assert f"{who} joined after the backup, and stays enrolled" in restored.stdout
            assert "warning" not in restored.stderr
        users = {name: Client(local.client.url, token) for name, token in tokens.items()}
        assert users["kept"].whoami().user.role == "operator"
        lowered = users["lowered"].whoami().user
        assert (lowered.role, lowered.namespaces) == ("viewer", ("optics",))
        for name in ("leaked", "gone"):
            with pytest.raises(Refused, match="was revoked"):
                users[name].whoami()
        assert "gone" not in [user.name for user in local.client.users()]
        wait_until(lambda: not may_use_bus(local, hosts["lab"]), "the bus to be told")
        assert [may_use_bus(local, hosts[name]) for name in ("later", "stays")] == [False, True]
        assert [may_use_bus(local, hosts[name]) for name in ("new", "watcher")] == [True, True]
        local.client.remove_node("new")
        local.client.remove_observer("watcher")
        assert [may_use_bus(local, hosts[name]) for name in ("new", "watcher")] == [False, False]
        with pytest.raises(Refused, match="was removed"):
            join(local, "back", join_token)
        assert local.client.audit()[: len(before)] == before
        local_commands = local.client.audit(action="backup")
        assert [one.action for one in local_commands] == ["backup.create", "backup.restore", "backup.restore"]
        assert "user gone stays removed" in local_commands[-1].details["kept"]
        assert local_commands[0].credential.startswith("Unix user ")

    new_machine = LocalCluster(tmp_path / "new")
    restored = new_machine.refab("restore", file, "--json")
    assert json.loads(restored.stdout)["revocations"] == {"kept": [], "is_complete": False}
    assert "cannot know what was revoked since the backup" in restored.stderr


@pytest.mark.heavy
def test_a_restore_over_another_cluster_or_a_damaged_database_does_not_claim_to_know(local, tmp_path):
    local.refab("backup", tmp_path / "backup")
    with LocalCluster(tmp_path / "other", NODES) as other:
        other.client.add_user("ada", role="viewer")

    over_other = other.refab("restore", tmp_path / "backup", "--force")
    (other.home / "data/gateway/state.sqlite").write_text("damaged" * 1000)
    over_damaged = other.refab("restore", tmp_path / "backup", "--force")

    assert "ada" not in over_other.stdout
    assert "the first operator's token is the backup's again" in over_other.stderr
    for restored in (over_other, over_damaged):
        assert "cannot know what was revoked" in restored.stderr


def test_the_later_enrolment_of_a_name_or_a_key_is_kept_unless_it_is_revoked_or_expired(tmp_path):
    def host(name, key, issued_at, **others):
        return bus_keys.Enrolment("worker", name, key, issued_at, **others)

    in_backup = [host("same", "S", 100), host("renamed", "R", 100), host("new-key", "OLD", 100)]
    valid = [host("new-key", "NEW", 200), host("other-name", "R", 200), host("p", "P", 200, pilot="p"), in_backup[0]]
    invalid = [host("expired", "E", 200, expires_at=300), host("removed", "X", 50)]
    entry = new_entry("gateway.start")
    replaced = ReplacedAccess()
    replaced.rows[tables.audit_log] = [{"id": entry.id}]
    replaced.rows[tables.enrolments] = [one._asdict() for one in valid + invalid]
    replaced.rows[tables.revoked_keys] = [{"public_key": "R", "revoked_at": 199, "expires_at": None}]
    replaced.rows[tables.restricted_keys] = [{"public_key": "NEW", "issued_at": 201, "expires_at": None}]

    def restore(connection):
        store_entries(connection, [entry])
        connection.execute(tables.enrolments.insert(), [one._asdict() for one in in_backup])
        bus_keys.revoke_key(connection, "X", 60, None)

        assert keep_revocations(connection, replaced).kept == (
            "the key that the backup has for host new-key is revoked",
            "host new-key joined after the backup, and stays enrolled",
            "host other-name joined after the backup, and stays enrolled",
            "the workers of pilots that joined after the backup are revoked when those end (1 in all)",
        )
        assert bus_keys.find_unexpired(connection, "worker", 0) == valid
        assert bus_keys.restricted_since(connection, "NEW") == 201
        assert bus_keys.revoked_up_to(connection, "OLD") > 100

    in_new_database(tmp_path, restore)


def in_new_database(folder, work):
    async def steps():
        async with aclosing(GatewayDatabase(None, folder)) as database:
            await database.prepare()
            return await database.run(work)

    return asyncio.run(steps())


def test_a_host_that_was_only_upgraded_since_the_backup_is_not_taken_for_a_removed_one(tmp_path):
    enrolled = {"kind": "worker", "name": "lab", "public_key": "K", "issued_at": 100}
    replaced = ReplacedAccess()
    replaced.rows[tables.revoked_keys] = [{"public_key": "K", "revoked_at": 100, "expires_at": None}]
    replaced.rows[tables.restricted_keys] = [{"public_key": "K", "issued_at": 101, "expires_at": None}]

    def restore(connection):
        connection.execute(tables.enrolments.insert(), enrolled)
        kept = keep_revocations(connection, replaced).kept
        of_keys = (tables.enrolments, tables.revoked_keys, tables.restricted_keys)
        return kept, [connection.scalar(table.select().with_only_columns(table.c.public_key)) for table in of_keys]

    assert in_new_database(tmp_path, restore) == ((), ["K", "K", "K"])
