"""The gateway's database of users, tokens and hosts: the import of the old files, and gateways that share it."""

import asyncio
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, aclosing, closing
from functools import partial
from http.client import HTTPConnection

import asyncpg
import pytest
from compatibility import released, stored
from sqlalchemy import Engine, event, insert, make_url, select, text

from refab import Client, NotFound, Refused
from refab_common.bus.credentials import Key
from refab_common.bus.join_tokens import JoinTokenClaims
from refab_common.errors import DatabaseAway, RefabError
from refab_gateway.auth.accounts import Accounts
from refab_gateway.auth.hosts import Hosts
from refab_gateway.storage import tables
from refab_gateway.storage.database import GatewayDatabase
from refab_ops.local_cluster.ports import free_port
from support.bus import is_let_in
from support.waiting import wait_until

pytestmark = pytest.mark.heavy

SECRETS = {"ada": "refab_a_one", "admin": "refab_b_two", "former": "refab_c_three"}
REVOKED_KEY, HOST_KEY = Key.make().public, Key.make().public
ADA = {"name": "ada", "role": "user", "unix_user": "nobody", "namespaces": ["optics", "default"]}


def digest(name):
    return hashlib.sha256(SECRETS[name].encode()).hexdigest()


def write_old_files(folder, revoked_key=REVOKED_KEY):
    """As the first release wrote them. Only `ada` is a stored user; the others are or were the first operator."""
    token = {"note": "n", "created_at": "2026-12-25T19:50:50.060282Z", "expires_at": None, "made_with": ["gone"]}
    tokens = {digest(name): token | {"id": secret.split("_")[1], "user": name} for name, secret in SECRETS.items()}
    entry = {"issued_at": 4_000_000_000, "expires_at": None, "pilot": ""}
    hosts = {
        "holders": {"worker:n1": entry | {"public_key": HOST_KEY, "expires_at": 5_000_000_000, "pilot": "p-1"}},
        "revoked": {revoked_key: entry | {"public_key": revoked_key}},
        "tokens": {"j1": {"keys": [revoked_key], "expires_at": 5_000_000_000, "void": True}},
        "revised_at": 1234,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "accounts.json").write_text(json.dumps({"format": 1, "users": {"ada": ADA}, "tokens": tokens}))
    (folder / "hosts.json").write_text(json.dumps({"format": 1} | hosts))


def prepared(url, folder, work=lambda connection: None):
    async def run():
        async with aclosing(GatewayDatabase(url, folder)) as database:
            await database.prepare()
            return await database.run(work)

    return asyncio.run(run())


def contents(connection):
    found = {name: sorted(map(tuple, connection.execute(select(one)))) for name, one in tables.metadata.tables.items()}
    del found["audit_log"]  # A gateway adds to it as soon as it runs.
    return found | {"state": found["state"][0][2], "imported_files": len(found["imported_files"])}


IMPORTED = {
    "removed_users": [],
    "ended_tokens": [],
    "restricted_keys": [],
    "namespace_storage": [],
    "stored_files": [],
    "state": 1234,
    "users": [tuple(ADA.values()), ("admin", None, None, None), ("former", None, None, None)],
    "tokens": [
        (id, digest(name), name, "n", 1798228250.060282, None, ["gone"])
        for id, name in zip("abc", SECRETS, strict=True)
    ],
    "enrolments": [("worker", "n1", HOST_KEY, 4_000_000_000, 5_000_000_000, "p-1")],
    "revoked_keys": [(REVOKED_KEY, 4_000_000_000, None)],
    "join_tokens": [("j1", 5_000_000_000, True)],
    "join_token_uses": [("j1", REVOKED_KEY)],
    "imported_files": 2,
}

KILLED_IMPORT = """
import asyncio, os, pathlib, sys
from refab_gateway.storage import database, json_import
write, points = json_import.write_atomically, iter(range(100))

def write_between_two_points(*arguments):
    next(points) == int(sys.argv[3]) and os.kill(os.getpid(), 9)
    write(*arguments)
    next(points) == int(sys.argv[3]) and os.kill(os.getpid(), 9)

json_import.write_atomically = write_between_two_points
asyncio.run(database.GatewayDatabase(sys.argv[1] or None, pathlib.Path(sys.argv[2])).prepare())
"""


@pytest.mark.parametrize("point", [1, 3, 4, 5], ids=["one-marked", "before-commit", "after-commit", "one-emptied"])
def test_an_import_that_is_killed_is_finished_by_the_next_start(database_url, tmp_path, point):
    write_old_files(tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED_IMPORT, database_url or "", tmp_path, str(point)])
    assert killed.returncode == -signal.SIGKILL
    assert json.loads((tmp_path / "accounts.json").read_text())["format"] == 2

    assert prepared(database_url, tmp_path, contents) == IMPORTED
    assert [path.read_text() for path in tmp_path.glob("*.json")] == ['{"format": 2}'] * 2


def test_files_are_imported_once_and_never_merged(database_url, tmp_path):
    write_old_files(tmp_path)
    prepared(database_url, tmp_path, lambda connection: connection.execute(text("DELETE FROM users")))
    emptied = IMPORTED | {"users": [], "tokens": []}

    write_old_files(tmp_path)  # As in a second gateway's copy of the folder.
    assert prepared(database_url, tmp_path, contents) == emptied

    write_old_files(tmp_path, revoked_key=Key.make().public)  # As after a return to the first release.
    changed = (tmp_path / "hosts.json").read_text()
    with pytest.raises(RefabError, match=r"hosts\.json has not been imported"):
        prepared(database_url, tmp_path)
    assert (tmp_path / "hosts.json").read_text() == changed
    (tmp_path / "hosts.json").unlink()
    assert prepared(database_url, tmp_path, contents) == emptied


def test_no_file_is_emptied_while_the_other_is_refused(database_url, tmp_path):
    """The refusal advises dropping the database, so that must not hold the only copy of the users."""
    joined = insert(tables.enrolments).values(kind="worker", name="n2", public_key=Key.make().public, issued_at=0)
    prepared(database_url, tmp_path, lambda connection: connection.execute(joined))
    write_old_files(tmp_path)
    with pytest.raises(RefabError, match=r"hosts\.json has not been imported"):
        prepared(database_url, tmp_path)

    for path in tmp_path.glob("state.sqlite*"):
        path.unlink()
    assert prepared(None, tmp_path, contents) == IMPORTED


def test_a_gateway_that_starts_on_a_full_disk_recovers_when_there_is_room(tmp_path):
    write_old_files(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    async def steps():
        async with aclosing(GatewayDatabase(None, tmp_path)) as database:
            accounts = Accounts(database, "admin", None, "first")
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            try:
                with pytest.raises(DatabaseAway):
                    await database.prepare()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            await accounts.cache.check()
            assert (await accounts.identify(SECRETS["ada"].encode())).name == "ada"
            # Foreign keys are switched on when the connection is opened, which is the step that failed.
            await database.run(lambda connection: connection.execute(text("DELETE FROM users")))
            assert (await database.run(contents))["tokens"] == []

    asyncio.run(steps())


def test_only_the_gateways_user_can_read_its_sqlite_files(tmp_path):
    modes = prepared(None, tmp_path, lambda _: [path.stat().st_mode & 0o777 for path in tmp_path.glob("state.sqlite*")])
    assert modes == [0o600] * 3


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('{"format": 3}', "written by a newer Refab"),
        ('{"format": 2}', "moved to a database, but .* is new"),
        ('{"format": 1, "users": {"ada": 7}, "tokens": {}}', "cannot be read"),
        ("[", "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_at_every_start_and_left(tmp_path, content, said):
    (tmp_path / "accounts.json").write_text(content)
    for _ in range(2):
        with pytest.raises(RefabError, match=said):
            prepared(None, tmp_path)
    assert (tmp_path / "accounts.json").read_text() == content


@pytest.mark.parametrize(
    "statement",
    [
        insert(tables.users).values(name="ada"),
        insert(tables.users).values(name="bea", role="king"),
        insert(tables.tokens).values(id="d", digest="d", user="nobody", note="", created_at=0, made_with=[]),
        insert(tables.enrolments).values(kind="worker", name="n2", public_key=HOST_KEY, issued_at=0),
        insert(tables.join_token_uses).values(join_token="unknown", public_key=HOST_KEY),
    ],
    ids=["same-name", "unknown-role", "token-of-nobody", "same-key", "unknown-join-token"],
)
def test_the_schema_holds_its_invariants(database_url, tmp_path, statement):
    write_old_files(tmp_path)
    with pytest.raises(RefabError, match="constraint"):
        prepared(database_url, tmp_path, lambda connection: connection.execute(statement))


def test_checking_a_valid_token_makes_no_query(tmp_path, monkeypatch):
    monkeypatch.setattr("refab_gateway.auth.account_cache.MAX_AGE_SECONDS", 3600)
    write_old_files(tmp_path)
    statements = []

    def note(connection, cursor, statement, *_):
        statements.append(statement)

    async def steps():
        async with aclosing(GatewayDatabase(None, tmp_path)) as database:
            accounts = Accounts(database, "admin", None, "first")
            await accounts.cache.check()
            event.listen(Engine, "before_cursor_execute", note)
            try:
                return [(await accounts.identify(one.encode())).name for one in (SECRETS["ada"], "first")]
            finally:
                event.remove(Engine, "before_cursor_execute", note)

    assert (asyncio.run(steps()), statements) == (["ada", "admin"], [])


class Gateway:
    def __init__(self, folder, variables):
        self.port = free_port()
        own = {"DATA_DIR": str(folder), "TOKEN": "first", "USER": "admin", "GATEWAY_PORT": str(self.port)}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "refab_cli", "serve", "gateway"],
            env=os.environ | variables | {f"REFAB_{name}": value for name, value in own.items()},
            stderr=(folder / "log").open("w"),
        )
        self.client, self._log = self.using("first"), folder / "log"

    def using(self, token):
        return Client(f"http://127.0.0.1:{self.port}", token)

    def status(self, token, path="/whoami"):
        """Without the client's retries, which could hide a late answer."""
        assert self.process.poll() is None, self._log.read_text()
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            try:
                connection.request("GET", f"/api/v1{path}", headers={"Authorization": f"Bearer {token}"})
            except ConnectionRefusedError:
                return None
            return connection.getresponse().status

    def await_start(self):
        wait_until(lambda: self.status("first") == 200, "the gateway", 120)
        return self

    def refusal(self):
        assert self.process.wait(120) == 1
        said = self._log.read_text()
        assert "Traceback" not in said
        return said


@pytest.fixture
def start(nats_server, tmp_path):
    with ExitStack() as stack:

        def start(name, url=None, **variables):
            (tmp_path / name).mkdir(exist_ok=True)
            variables |= nats_server.variables("gateway") | {"REFAB_DATABASE_URL": url or ""}
            gateway = Gateway(tmp_path / name, variables)
            stack.callback(gateway.process.wait)
            stack.callback(gateway.process.kill)
            return gateway

        yield start


def check_imported_by_a_running_gateway(url, folder):
    """A gateway gives the bus's account a later date when it starts, so that is the one thing that has changed."""
    wait_until(lambda: prepared(url, folder, contents)["state"] > IMPORTED["state"], "the account's new date")
    assert prepared(url, folder, contents) | {"state": IMPORTED["state"]} == IMPORTED


def test_two_gateways_with_separate_folders_agree_as_soon_as_a_change_is_answered(
    start, nats_server, postgres_server, tmp_path
):
    url = postgres_server.fresh_url()
    for name in "ab":
        write_old_files(tmp_path / name / "gateway")
    a, b = [gateway.await_start() for gateway in (start("a", url), start("b", url))]
    for gateway in (a, b):
        wait_until(lambda gateway=gateway: gateway.status(SECRETS["ada"]) == 200, "the import")
        assert [gateway.status(secret) for secret in SECRETS.values()] == [200, 200, 401]
    check_imported_by_a_running_gateway(url, tmp_path / "a/gateway")

    a.client.add_user("bea", role="operator")
    bea = b.client.create_token("bea").token
    assert a.status(bea, "/users") == 200
    b.client.change_user("bea", role="viewer")
    assert a.status(bea, "/users") == 403
    a.client.revoke_token(SECRETS["ada"])
    assert b.status(SECRETS["ada"]) == 401
    b.client.add_user("former")  # A new user does not inherit a former first operator's tokens.
    assert a.status(SECRETS["former"]) == 401

    with closing(HTTPConnection("127.0.0.1", b.port)) as waiting:
        waiting.connect()
        b.process.send_signal(signal.SIGSTOP)  # It wakes with an old copy, and with a request that is already there.
        a.client.remove_user("bea")
        waiting.request("GET", "/api/v1/whoami", headers={"Authorization": f"Bearer {bea}"})
        b.process.send_signal(signal.SIGCONT)
        assert waiting.getresponse().status == 401

    (credential := tmp_path / "audit.creds").write_text(a.client.add_observer("audit").credential)
    assert is_let_in(observer := nats_server.settings(nats_credentials=credential))
    with pytest.raises(Refused, match="already"):
        b.client.add_observer("audit")
    b.client.remove_observer("audit")
    assert (is_let_in(observer), a.client.observers()) == (False, [])
    for remove in (a.client.remove_observer, a.client.remove_user):
        with pytest.raises(NotFound):
            remove("a\0b")
    # The audit log is shared, so the first gateway shows what was done through either.
    changes = [one.action for one in a.client.audit(target="bea", outcome="done")]
    assert changes == ["user.add", "user.change", "user.remove"]
    assert [one.outcome for one in b.client.audit(target="a?b")] == ["refused"] * 2


def test_two_gateways_that_start_together_in_one_folder_import_it_once(start, tmp_path):
    write_old_files(tmp_path / "a/gateway")
    for gateway in (start("a"), start("a")):
        wait_until(lambda gateway=gateway: gateway.status(SECRETS["ada"]) == 200, "the import", 120)
    check_imported_by_a_running_gateway(None, tmp_path / "a/gateway")


def test_tokens_and_revocations_hold_while_the_database_is_away(start, nats_server, postgres_server, tmp_path):
    url = postgres_server.fresh_url()
    name = make_url(url.replace("{service}", "gateway")).database

    async def allow_connections(allowed):
        connection = await asyncpg.connect(postgres_server.dsn(), ssl=False)
        await connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS {allowed}")
        await connection.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name)
        await connection.close()

    write_old_files(tmp_path / "a/gateway")
    a = start("a", url).await_start()
    (credential := tmp_path / "audit.creds").write_text(a.client.add_observer("audit").credential)
    a.client.remove_observer("audit")

    asyncio.run(allow_connections(False))
    b = start("b", url).await_start()
    assert [a.status(one) for one in (SECRETS["ada"], "refab_wrong")] == [200, 401]
    assert [a.status("first", path) for path in ("/users", "/observers")] == [200, 503]
    assert b.status(SECRETS["ada"]) == 503
    nats_server.wipe()
    wait_until(lambda: not is_let_in(nats_server.settings(nats_credentials=credential)), "the list to be sent again")

    asyncio.run(allow_connections(True))
    wait_until(lambda: b.status(SECRETS["ada"]) == 200, "the second gateway to read the tokens")
    b.client.revoke_token(SECRETS["ada"])
    assert a.status(SECRETS["ada"]) == 401


def test_tokens_hold_while_the_database_hangs(start, postgres_server, tmp_path):
    url = postgres_server.fresh_url()
    write_old_files(tmp_path / "a/gateway")
    a = start("a", url).await_start()

    async def ask_during_a_hang():
        name = make_url(url.replace("{service}", "gateway")).database
        connection = await asyncpg.connect(postgres_server.dsn(name), ssl=False)
        await connection.execute("BEGIN; LOCK TABLE state")
        statuses = [a.status(one) for one in ("refab_wrong", SECRETS["ada"])]
        await connection.close()
        return statuses

    assert asyncio.run(ask_during_a_hang()) == [401, 200]
    assert a.status(a.client.create_token("ada").token) == 200


def test_two_gateways_let_only_as_many_hosts_join_as_the_token_allows(nats_server, postgres_server, tmp_path):
    url, claims = postgres_server.fresh_url(), JoinTokenClaims(5_000_000_000, hosts=7)

    async def steps():
        async with aclosing(GatewayDatabase(url, tmp_path)) as a, aclosing(GatewayDatabase(url, tmp_path)) as b:
            joins = []
            for prefix, database in (("a", a), ("b", b)):
                await database.prepare()
                hosts = Hosts(database, nats_server.settings(), nats_server.secrets.issuer_file)
                joins += [partial(hosts.enrol, "worker", f"{prefix}{n}", Key.make().public) for n in range(20)]
            return await asyncio.gather(*(join(None, claims) for join in joins), return_exceptions=True)

    assert Counter(map(type, asyncio.run(steps()))) == {tuple: 7, Refused: 33}


def test_a_newer_database_is_refused_and_left_as_it_is(start, database_url, tmp_path):
    write_old_files(folder := tmp_path / "a/gateway")
    newer = text("UPDATE alembic_version SET version_num = 'gateway_999' WHERE version_num LIKE 'gateway%'")
    prepared(database_url, folder, lambda connection: connection.execute(newer))
    assert "was written by a newer Refab (it has the unknown revision gateway_999" in start("a", database_url).refusal()


@pytest.mark.skipif(not released.is_in_history(), reason="the first release is not in this clone's history")
def test_the_first_release_refuses_an_upgraded_gateway_and_its_backup(start, tmp_path):
    home = stored.unpack(stored.FOLDER / "format-1/home", tmp_path / "home")
    prepared(None, home / "data/gateway")
    shutil.copytree(home / "data/gateway", tmp_path / "a/gateway")
    old = released.unpack(tmp_path / "source")

    def refab(*words, **variables):
        env = os.environ | {"REFAB_HOME": str(home)} | variables
        return subprocess.run(
            [sys.executable, "-P", "-m", "refab_cli", *words], env=env, capture_output=True, text=True
        )

    assert "run the newer release that wrote it" in start("a", **old).refusal()
    assert refab("backup", tmp_path / "copy").returncode == 0
    for words in (["up", "--detach"], ["restore", tmp_path / "copy", "--force"]):
        assert "was written by a newer Refab" in refab(*words, **old).stderr
