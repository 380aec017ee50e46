"""TLS with a private authority, to NATS, between its servers, and to PostgreSQL."""

import asyncio
import signal
import socket
import ssl
from contextlib import ExitStack

import asyncpg
import nats.errors
import pytest
import trustme
from sqlalchemy import text

from refab_common.bus.connection import BUS_ERRORS, connect
from refab_common.bus.streams import CONTROL_STREAM, open_session
from refab_common.errors import DatabaseAway
from refab_common.storage.database import open_database
from refab_common.system.retry import keep_trying
from support.bus import await_reload, is_let_in, issue, names_shown
from support.servers import NatsServer


def test_three_servers_route_over_tls_and_renew_their_certificate_under_a_connection(tmp_path):
    tls = issue(authority := trustme.CA(), tmp_path, "old")
    servers = NatsServer.cluster(tmp_path, tls)
    settings = servers[0].settings()

    async def steps():
        async for attempt in keep_trying("a leader", BUS_ERRORS):
            with attempt:
                async with open_session(settings, "test") as session:
                    assert (await session.jetstream.stream_info(CONTROL_STREAM)).config.num_replicas == 3
        first, last = [await connect(settings.model_copy(update={"nats_url": one.url}), "test") for one in servers[::2]]
        async with first, last:
            await last.subscribe("echo", cb=echo)
            issue(authority, tmp_path, "new")
            for server in servers:
                server.process.send_signal(signal.SIGHUP)
            for server in servers:
                await asyncio.to_thread(await_reload, server.log)
                assert "new" in names_shown(server.port, tls)
            async for attempt in keep_trying("the route", (nats.errors.NoRespondersError,)):
                with attempt:
                    assert (await first.request("echo", b"routed", 60)).data == b"routed"

    async def echo(message):
        await message.respond(message.data)

    with ExitStack() as running:
        for server in servers:
            running.callback(server.kill)
            server.start()
        asyncio.run(asyncio.wait_for(steps(), 120))
        with socket.create_connection(("127.0.0.1", servers[0].route_port), timeout=30) as route:
            assert "new" in names_on_route(route, tls)
        with pytest.raises(ConnectionError, match="certificate that is not trusted"):
            is_let_in(settings.model_copy(update={"tls_ca": None}))
        servers[0].kill()
        servers[1].kill()
        assert is_let_in(settings)


def names_on_route(route, tls):
    """A route begins with the handshake, and the caller must show a certificate too."""
    context = ssl.create_default_context(cafile=tls.ca)
    context.load_cert_chain(tls.cert, tls.key)
    with context.wrap_socket(route, server_hostname="127.0.0.1") as secure:
        return [name for _, name in secure.getpeercert()["subjectAltName"]]


def test_postgres_is_verified_against_a_private_authority(postgres_server, tmp_path, monkeypatch):
    tls = issue(trustme.CA(), tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    stranger = issue(trustme.CA(), elsewhere)

    async def serve_tls():
        connection = await asyncpg.connect(postgres_server.dsn(), ssl=False)
        for name, path in (("server.crt", tls.cert), ("server.key", tls.key)):
            # The server writes them itself, since it may be another user's or in a container.
            lines = f"SELECT unnest(string_to_array($pem${path.read_text()}$pem$, E'\\n'))"
            await connection.execute(f"COPY ({lines}) TO PROGRAM 'umask 077; cat >{name}'")
        await connection.execute("ALTER SYSTEM SET ssl = on")
        await connection.execute("SELECT pg_reload_conf()")
        while await connection.fetchval("SHOW ssl") != "on":
            await asyncio.sleep(0.02)
        await connection.close()

    async def is_encrypted(url):
        database = open_database(url, "test", tmp_path)
        try:
            query = text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
            return await database.run(lambda connection: connection.scalar(query))
        finally:
            await database.close()

    asyncio.run(serve_tls())
    url = f"{postgres_server.fresh_url()}?sslmode=verify-full"
    monkeypatch.setenv("REFAB_TLS_CA", str(tls.ca))
    assert asyncio.run(is_encrypted(url))
    for wrong in (f"{url}&sslrootcert={stranger.ca}", url.replace("127.0.0.1", "localhost")):
        with pytest.raises(DatabaseAway, match="certificate verify failed"):
            asyncio.run(is_encrypted(wrong))
