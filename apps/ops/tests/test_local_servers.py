"""The local cluster's NATS, which the test servers share, and the test servers themselves."""

import asyncio
from pathlib import Path

import asyncpg
import nats
import pytest

from refab_common.bus.connection import connect
from refab_common.errors import BadInput, RefabError
from refab_ops.programs import nats_binary
from support.servers import NatsServer, PostgresServer


def append(server: NatsServer) -> int:
    """Store one message and return its sequence number."""

    async def publish() -> int:
        async with await connect(server.settings(), "test") as connection:
            await connection.jetstream().add_stream(name="notes", subjects=["note"])
            return (await connection.jetstream().publish("note", b"hello")).seq

    return asyncio.run(publish())


def test_nats_keeps_its_store_until_a_test_loses_some_or_all_of_it(nats_server: NatsServer) -> None:
    assert append(nats_server) == 1
    saved = nats_server.save_store()
    assert append(nats_server) == 2
    nats_server.kill()
    nats_server.start()
    assert append(nats_server) == 3
    nats_server.restore_store(saved)
    assert append(nats_server) == 2
    nats_server.wipe()
    assert append(nats_server) == 1


def test_nats_refuses_a_client_without_a_credential(nats_server: NatsServer) -> None:
    with pytest.raises(nats.errors.Error, match="Authorization Violation"):
        asyncio.run(nats.connect(f"nats://127.0.0.1:{nats_server.port}", allow_reconnect=False, connect_timeout=60))


def test_postgres_lets_its_role_create_databases(postgres_server: PostgresServer) -> None:
    async def create_and_enter() -> str:
        admin = await asyncpg.connect(postgres_server.dsn())
        await admin.execute("CREATE DATABASE made_by_a_test")
        await admin.close()
        connection = await asyncpg.connect(postgres_server.dsn("made_by_a_test"))
        encoding = await connection.fetchval("SHOW server_encoding")
        await connection.close()
        return encoding

    assert asyncio.run(create_and_enter()) == "UTF8"


def test_the_variable_comes_before_the_path(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in ("nats-server", "chosen"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("REFAB_NATS_SERVER", raising=False)
    assert nats_binary.find_nats_server() == tmp_path / "nats-server"

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REFAB_NATS_SERVER", "./chosen")
    assert nats_binary.find_nats_server() == tmp_path / "chosen"

    monkeypatch.setenv("REFAB_NATS_SERVER", "./missing")
    with pytest.raises(BadInput, match=r"REFAB_NATS_SERVER is './missing'"):
        nats_binary.find_nats_server()


def test_a_machine_without_apt_is_told_how_to_get_nats(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("REFAB_NATS_SERVER", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("shutil.which", lambda name, path=None: None)
    with pytest.raises(RefabError, match=r"has no apt\nInstall nats-server .* REFAB_NATS_SERVER"):
        nats_binary.find_nats_server()
