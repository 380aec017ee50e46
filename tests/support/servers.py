"""Real NATS and PostgreSQL servers on loopback: containers where an engine has their images, else local programs."""

import asyncio
import functools
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import asyncpg
import pytest

from refab_common.bus.setup import BusSecrets, Tls, make_secrets
from refab_common.settings import RuntimeSettings
from refab_ops.local_cluster.ports import free_port
from refab_ops.programs.nats_binary import find_nats_server
from support.programs.postgres_binaries import find_postgres
from support.selection import require_servers
from support.waiting import wait_until


def stand_in_images() -> dict[str, str]:
    """The images that `make test-containers` has made, by the names of those that they stand in for."""
    return json.loads(os.environ.get("TEST_STAND_INS", "{}"))


NATS_IMAGE = stand_in_images().get("nats", "nats:2.15.1-alpine")
POSTGRES_IMAGE = stand_in_images().get("postgres", "postgres:17-alpine")
POSTGRES_OPTIONS = ["-c", "fsync=off", "-c", "max_connections=300"]


def docker_answers() -> bool:
    """Only an engine on this machine counts, since the tests share its loopback and its folders."""
    import docker

    host = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    if not host.startswith("unix://") or not Path(host.removeprefix("unix://")).is_socket():
        return False
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return bool(client.ping())
    except (docker.errors.DockerException, OSError):
        return False


def may_pull_images() -> bool:
    return os.environ.get("TEST_PULL_IMAGES") == "1"


@functools.cache
def can_run_image(image: str) -> bool:
    if not docker_answers():
        return False
    import docker

    with closing(docker.from_env()) as client:
        return may_pull_images() or bool(client.images.list(image))


@contextmanager
def _container(image: str, command: list[str], ports: tuple[int, int], **options: Any) -> Iterator[None]:
    from testcontainers.core.config import testcontainers_config
    from testcontainers.core.container import DockerContainer

    testcontainers_config.ryuk_disabled = True  # Its reaper would listen on every interface.
    inside, outside = ports
    container = DockerContainer(image, command=command, **options)
    container.ports[f"{inside}/tcp"] = ("127.0.0.1", outside)  # `with_bind_ports` takes no address.
    with container:
        yield


@contextmanager
def _process(
    command: list[Any], log: Path, answers: Callable[[], bool], stop: signal.Signals, **options: Any
) -> Iterator[Any]:
    with log.open("ab") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or answers(), f"{command[0]} to answer")
            assert process.poll() is None, log.read_text()
            yield process
        finally:
            process.send_signal(stop)


class NatsServer:
    """One NATS server on a free loopback port, which a test can kill, restart and make lose its stored messages."""

    def __init__(self, folder: Path, secrets: BusSecrets | None = None, tls: Tls | None = None) -> None:
        folder.mkdir(exist_ok=True)
        self.port, self.secrets, self.tls = free_port(), secrets or make_secrets(folder / "bus"), tls
        self.store, self.log = folder / "store", folder / "nats.log"
        self.peers = [self]
        self.route_port = 0
        self.process: subprocess.Popen[bytes] | None = None
        self._folder = folder
        self._running: ExitStack | None = None

    @classmethod
    def cluster(cls, folder: Path, tls: Tls | None = None) -> list["NatsServer"]:
        """Three servers, not yet started. They are always local programs."""
        shared, ports = make_secrets(folder / "bus"), set[int]()
        while len(ports) < 6:
            ports.add(free_port())
        servers = [cls(folder / f"nats{number}", shared, tls) for number in (1, 2, 3)]
        for server in servers:
            server.port, server.route_port, server.peers = ports.pop(), ports.pop(), servers
        return servers

    @property
    def url(self) -> str:
        return f"{'tls' if self.tls else 'nats'}://127.0.0.1:{self.port}"

    def variables(self, role: Literal["service", "gateway"] = "service") -> dict[str, str]:
        """With which a service reaches this server, or its whole cluster."""
        where = {"NATS_URL": ",".join(peer.url for peer in self.peers), "STREAM_REPLICAS": len(self.peers)}
        where |= {"TLS_CA": self.tls.ca} if self.tls else {}
        return {f"REFAB_{name}": str(value) for name, value in where.items()} | self.secrets.variables(role)

    def settings(self, **more: Any) -> RuntimeSettings:
        """For `connect` and `open_session`, with a service's rights."""
        fields = {name.removeprefix("REFAB_").lower(): value for name, value in self.variables().items()}
        return RuntimeSettings.model_validate(fields | more)

    def start(self) -> None:
        """Serve on the same port and store as before, and return once it answers."""
        require_servers("NATS")
        assert self._running is None, "NATS is already running"
        self.store.mkdir(exist_ok=True)
        config, contained = self._folder / "nats.conf", can_run_image(NATS_IMAGE) and not (self.route_port or self.tls)
        config.write_text(
            self.secrets.server_config(
                "0.0.0.0:4222" if contained else f"127.0.0.1:{self.port}",
                self.store,
                name=self._folder.name,
                cluster_listen=f"127.0.0.1:{self.route_port}" if self.route_port else None,
                routes=[f"127.0.0.1:{peer.route_port}" for peer in self.peers],
                tls=self.tls,
            )
        )
        if contained:
            volumes = [(str(self._folder), str(self._folder), "rw")]
            server = _container(NATS_IMAGE, ["-c", str(config)], (4222, self.port), volumes=volumes, user=os.getuid())
        else:
            command = [find_nats_server(), "--config", config]
            server = _process(command, self.log, self._answers, signal.SIGKILL)
        self._running = ExitStack()
        self.process = self._running.enter_context(server)
        wait_until(self._answers, "NATS to answer")

    def kill(self) -> None:
        """As `kill -9` does."""
        if self._running:
            self._running.close()
            self._running = None

    def wipe(self) -> None:
        """Lose the whole store."""
        with self._stopped():
            shutil.rmtree(self.store)

    def save_store(self) -> Path:
        with self._stopped():
            return shutil.copytree(self.store, Path(tempfile.mkdtemp(dir=self._folder), "store"))

    def restore_store(self, saved: Path) -> None:
        """Lose all that was stored since `save_store` returned this copy."""
        with self._stopped():
            shutil.rmtree(self.store, ignore_errors=True)
            shutil.copytree(saved, self.store)

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """A server that was running is killed for the change and started again; a killed one stays down."""
        was_running = self._running is not None
        self.kill()
        yield
        if was_running:
            self.start()

    def _answers(self) -> bool:
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                return connection.recv(4) == b"INFO"
        except OSError:
            return False


@dataclass(frozen=True)
class PostgresServer:
    """The address and password of the PostgreSQL server that the tests of one pytest process share."""

    port: int
    password: str

    def dsn(self, database: str = "postgres") -> str:
        """For asyncpg itself."""
        return f"postgresql://refab:{self.password}@127.0.0.1:{self.port}/{database}"

    def fresh_url(self) -> str:
        """A value for REFAB_DATABASE_URL whose databases do not exist yet."""
        return self.dsn(f"test_{secrets.token_hex(6)}_{{service}}").replace("postgresql", "postgresql+asyncpg", 1)

    def offer_tls(self, tls: Tls) -> None:
        """The server writes the files itself, since it may run in a container and insists on owning its key."""

        async def configure() -> None:
            connection = await asyncpg.connect(self.dsn(), ssl=False)
            for name, path in (("server.crt", tls.cert), ("server.key", tls.key)):
                lines = f"SELECT regexp_split_to_table('{Path(path).read_text()}', '\n')"
                await connection.execute(f"COPY ({lines}) TO PROGRAM 'umask 077 && cat > {name}'")
            await connection.execute("ALTER SYSTEM SET ssl = on")
            await connection.execute("SELECT pg_reload_conf()")
            await connection.close()

        asyncio.run(configure())
        wait_until(lambda: self.answers(ssl="require"), "PostgreSQL to offer TLS")

    def answers(self, ssl: str = "disable") -> bool:
        async def connect() -> None:
            await (await asyncpg.connect(self.dsn(), ssl=ssl)).close()

        try:
            asyncio.run(connect())
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
            return False
        return True


@contextmanager
def _local_postgres(server: PostgresServer) -> Iterator[None]:
    programs, variables = find_postgres()
    # Not under pytest's own folder, which no other user can enter.
    with tempfile.TemporaryDirectory(prefix="refab-postgres-") as name:
        folder = Path(name)
        options: dict[str, Any] = {"cwd": folder, "env": os.environ | variables | {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        (folder / "password").write_text(server.password)
        (folder / "password").chmod(0o644)
        initdb = [programs / "initdb", "data", "-Urefab", "-Ascram-sha-256", "--pwfile=password", "-EUTF8", "--no-sync"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        postgres = [programs / "postgres", "-Ddata", "-h127.0.0.1", f"-p{server.port}", "-k", "", *POSTGRES_OPTIONS]
        with _process(postgres, folder / "log", server.answers, signal.SIGQUIT, **options):
            yield


@pytest.fixture
def nats_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[NatsServer]:
    server = NatsServer(tmp_path_factory.mktemp("nats"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="session")
def postgres_server() -> Iterator[PostgresServer]:
    require_servers("PostgreSQL")
    server = PostgresServer(free_port(), secrets.token_hex(16))
    if can_run_image(POSTGRES_IMAGE):
        variables = {"POSTGRES_USER": "refab", "POSTGRES_PASSWORD": server.password}
        running = _container(POSTGRES_IMAGE, POSTGRES_OPTIONS, (5432, server.port), env=variables)
    else:
        running = _local_postgres(server)
    with running:
        wait_until(server.answers, "PostgreSQL to answer")
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.server)])
def database_url(request: pytest.FixtureRequest) -> str | None:
    """The value of REFAB_DATABASE_URL, which SQLite does without."""
    return request.getfixturevalue("postgres_server").fresh_url() if request.param == "postgres" else None
