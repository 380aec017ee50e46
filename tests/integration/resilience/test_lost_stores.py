"""A service refuses a database that is missing or out of date, and an operator can restore it or start afresh."""

import asyncio
import shutil
import time
from contextlib import asynccontextmanager, suppress
from importlib import import_module

import asyncpg
import pytest
from compatibility import stored
from sqlalchemy import delete, make_url, update

from refab import Client, NotFound, RefabError
from refab_common.bus.streams import open_session
from refab_common.errors import StoreLost
from refab_common.runtime import store_check
from refab_common.storage.database import open_database
from refab_common.storage.marks import MARK_RECORD
from refab_common.storage.schema import records, source
from refab_common.system.retry import leaves
from refab_ops.backup.installation import Installation
from refab_ops.backup.lost_stores import find_lost_stores
from refab_ops.doctor.health_checks import check_health
from refab_ops.doctor.unmarked_home import check_unmarked_home
from refab_ops.local_cluster.ports import free_port
from refab_ops.services import SERVICES
from support.cluster import LocalCluster
from support.waiting import wait_until

TOKEN = "the-first-operators-token"


class Databases:
    """Copies, deletes and puts back the services' databases, as an operator could while they are stopped."""

    def __init__(self, data, url):
        self._data = data
        self._url = url

    def copy(self, service, label):
        if self._url:
            self._execute(f"CREATE DATABASE {self._name(service)}_{label} TEMPLATE {self._name(service)}")
        else:
            shutil.copytree(self._data / service, self._data.parent / f"{service}-{label}")

    def delete(self, service):
        if self._url:
            self._execute(f"DROP DATABASE IF EXISTS {self._name(service)} WITH (FORCE)")
        for path in (self._data / service).glob("state.sqlite*"):
            path.unlink()

    def put_back(self, service, label):
        """With SQLite this replaces the service's whole folder, so its own file of marks is as old as the database."""
        self.delete(service)
        if self._url:
            self._execute(f"CREATE DATABASE {self._name(service)} TEMPLATE {self._name(service)}_{label}")
        else:
            shutil.rmtree(self._data / service)
            shutil.copytree(self._data.parent / f"{service}-{label}", self._data / service)

    def _name(self, service):
        return self._url.rpartition("/")[2].format(service=service)

    def _execute(self, statement):
        async def execute():
            url = make_url(self._url).set(drivername="postgresql", database="postgres")
            connection = await asyncpg.connect(url.render_as_string(hide_password=False))
            try:
                await connection.execute(statement)
            finally:
                await connection.close()

        asyncio.run(execute())


class Deployment:
    """Runs real services in this process, each on demand."""

    def __init__(self, bus, data, database_url, monkeypatch):
        self.bus = bus
        self.data = data
        self.database_url = database_url
        self.databases = Databases(data, database_url)
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        own = {"DATA_DIR": data, "DATABASE_URL": database_url or "", "TOKEN": TOKEN, "GATEWAY_PORT": port}
        for name, value in (bus.variables("gateway") | {f"REFAB_{name}": own[name] for name in own}).items():
            monkeypatch.setenv(name, str(value))

    @asynccontextmanager
    async def running(self, service):
        """Yields the service's task, once the service has reported a mark that the bus did not have."""
        stop = asyncio.Event()
        async with open_session(self.bus.settings(), "test") as session:
            reports = await session.client.subscribe(f"refab.marks.{service}")
            serving = asyncio.create_task(import_module(f"refab_{service}.app").serve(stop))
            try:
                async with asyncio.timeout(60):
                    while not (reports.pending_msgs or serving.done()):
                        await asyncio.sleep(0.01)
                yield serving
            finally:
                stop.set()
                await serving

    def run(self, service):
        """Runs the service until it has changed its database."""

        def add_user():
            with Client(self.url, TOKEN) as client:
                client.add_user(f"user{time.monotonic_ns()}")

        async def run():
            async with self.running(service) as serving, open_session(self.bus.settings(), "test") as session:
                if service == "gateway":
                    before = await store_check.read_report(session, service)
                    await asyncio.to_thread(add_user)
                    while not serving.done() and await store_check.read_report(session, service) == before:
                        await asyncio.sleep(0.01)

        asyncio.run(run())

    def refusal(self, service):
        async def start():
            async with asyncio.timeout(60):
                await import_module(f"refab_{service}.app").serve(asyncio.Event())

        return refusal_in(start())

    def forget_files(self):
        """Leaves the bus as the only witness, as it is for a container without a volume."""
        shutil.rmtree(self.data / "marks", ignore_errors=True)
        for path in self.data.glob("*/marks.json"):
            path.unlink()


def refusal_in(work):
    with pytest.raises(ExceptionGroup) as raised:
        asyncio.run(work)
    error = leaves(raised.value)[0]
    assert isinstance(error, StoreLost), raised.value
    return str(error)


@pytest.fixture
def site(nats_server, database_url, tmp_path, monkeypatch):
    return Deployment(nats_server, tmp_path / "data", database_url, monkeypatch)


@pytest.mark.parametrize(
    "service",
    [name if name in ("scheduler", "gateway") else pytest.param(name, marks=pytest.mark.heavy) for name in SERVICES],
)
def test_the_bus_alone_and_the_files_alone_each_show_a_missing_or_old_database(site, service):
    def assert_refused():
        site.databases.put_back(service, "old")
        if only_the_bus_knows:
            site.forget_files()
        assert f"the {service}'s database is an old copy" in site.refusal(service)
        site.databases.delete(service)
        if only_the_bus_knows:
            site.forget_files()
        for _ in range(2):  # A refusal must not make the next start look like an ordinary one.
            said = site.refusal(service)
            assert f"the {service}'s database is missing or empty" in said
            assert "refab restore FILE --force" in said
            assert f"--without {service}" in said

    site.run(service)
    site.databases.copy(service, "old")
    site.run(service)
    site.databases.copy(service, "latest")

    only_the_bus_knows = True
    assert_refused()
    site.databases.put_back(service, "latest")
    site.run(service)
    site.databases.copy(service, "last")

    only_the_bus_knows = False
    site.bus.wipe()
    assert_refused()
    (found,) = find_lost_stores(Installation.from_environment())
    assert f"the {service}'s database is missing or empty" in str(found)
    site.databases.put_back(service, "last")
    site.run(service)
    assert find_lost_stores(Installation.from_environment()) == []


def test_another_service_remembers_what_the_bus_and_the_folder_have_lost(site, monkeypatch, tmp_path):
    site.run("scheduler")
    monkeypatch.setenv("REFAB_DATA_DIR", str(tmp_path / "another-machine"))
    site.run("inventory")  # This is its first start, in a cluster that has already run.
    site.bus.wipe()
    site.run("inventory")

    monkeypatch.setenv("REFAB_DATA_DIR", str(site.data))
    site.databases.delete("scheduler")
    shutil.rmtree(site.data)
    assert "is missing or empty, according to the inventory's report on the bus" in site.refusal("scheduler")


def test_a_service_whose_folder_outlived_going_back_a_release_starts_after_the_next_upgrade(site):
    """Under Compose, a restore does not reach the provisioner's volume, so its file of marks stays."""

    async def restore_and_run_as_a_release_without_marks():
        database = open_database(site.database_url, "provisioner", site.data / "provisioner")

        def transaction(connection):
            connection.execute(delete(records).where(records.c.kind == MARK_RECORD))
            connection.execute(update(source).values(incarnation="0badcafe", lease_until=-database.clock))

        await database.run(transaction)
        await database.close()

    site.run("provisioner")
    site.bus.wipe()
    asyncio.run(restore_and_run_as_a_release_without_marks())
    site.run("provisioner")
    assert find_lost_stores(Installation.from_environment()) == []


def test_a_database_that_is_deleted_under_its_service_ends_it_and_the_gateway_says_why(site, monkeypatch):
    async def lose():
        async with site.running("scheduler") as serving:
            await asyncio.to_thread(site.databases.delete, "scheduler")
            await asyncio.wait([serving], timeout=60)

    def diagnose():
        with Client(site.url, TOKEN) as client:
            wait_until(lambda: answers(client), "the gateway")
            return list(check_health(client.health(), lambda part: "see its log"))

    async def ask_the_gateway():
        async with site.running("gateway"):
            return await asyncio.to_thread(diagnose)

    monkeypatch.setattr(store_check, "REPORT_SECONDS", 0.05)
    assert "the scheduler's database is missing or empty" in refusal_in(lose())
    (finding,) = [one for one in asyncio.run(ask_the_gateway()) if one.check == "stores"]
    assert finding.level == "broken"
    assert "--without scheduler" in finding.advice


def answers(client):
    with suppress(RefabError):
        return client.whoami()


@pytest.mark.server
def test_a_home_of_the_first_release_has_no_marks_and_its_databases_are_compared_with_each_other(tmp_path):
    home = stored.unpack(stored.FOLDER / "format-1/home", tmp_path / "home")
    check_unmarked_home(home)
    Databases(home / "data", None).delete("scheduler")
    cluster = LocalCluster(home)
    try:
        assert "the scheduler's database is missing or empty, according to the" in refused_up(cluster)
    finally:
        cluster.refab("down")


# Whole local clusters

NODE = "nodes: [{name: n1, cpus: 4, memory: 4G}]"


def refused_up(cluster):
    done = cluster.refab("up", "--detach", check=False)
    assert done.returncode
    assert "ready" not in done.stdout
    return done.stderr


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_a_cluster_that_lost_its_scheduler_starts_afresh_or_from_a_backup(database_url, tmp_path):
    runs, gate = tmp_path / "runs", tmp_path / "gate"
    (tmp_path / "step.sh").write_text(
        f"#!/bin/sh\necho $1 >> {runs}\n[ $1 = first ] && exit\nuntil [ -e {gate} ]; do sleep 0.05; done\n"
    )
    (tmp_path / "step.sh").chmod(0o755)
    (tmp_path / "step.sub").write_text("executable = step.sh\narguments = $(JOB)\nqueue\n")
    (tmp_path / "two.dag").write_text("JOB first step.sub\nJOB second step.sub\nPARENT first CHILD second\n")

    with LocalCluster(tmp_path / "home", NODE, env={"REFAB_DATABASE_URL": database_url}) as cluster:
        databases = Databases(cluster.home / "data", database_url)
        cluster.refab("users", "add", "ada")
        assert cluster.refab("run", "--", "echo", "a secret").stdout == "a secret\n"
        cluster.refab("backup", tmp_path / "monday")
        cluster.refab("submit", "two.dag", cwd=tmp_path)
        wait_until(lambda: runs.exists() and runs.read_text() == "first\nsecond\n", "the second node to start")
        last_id = max(int(job.id) for job in cluster.client.jobs())
        cluster.refab("down")
        gate.touch()

        databases.delete("scheduler")
        said = refused_up(cluster)
        assert "the scheduler's database is missing or empty" in said
        assert "--without scheduler" in said
        findings = cluster.json("doctor", check=False)["findings"]
        assert [one["level"] for one in findings if one["check"] == "stores"] == ["broken"]
        assert "missing or empty" in cluster.refab("backup", tmp_path / "bad", check=False).stderr
        assert not (tmp_path / "bad").exists()

        said = cluster.refab("backup", tmp_path / "rest", "--without", "scheduler").stderr
        assert "discards all jobs, workflows" in said
        cluster.refab("restore", tmp_path / "rest", "--force")
        cluster.up()
        assert cluster.refab("run", "--", "echo", "new").stdout == "new\n"
        (job,) = cluster.client.jobs()
        assert int(job.id) > last_id
        with pytest.raises(NotFound):
            cluster.client.job("1")
        assert "a secret" not in cluster.refab("logs", "1", check=False).stdout
        assert cluster.json("workflows") == []
        assert "ada" in cluster.refab("users", "list").stdout
        assert runs.read_text() == "first\nsecond\n"
        cluster.refab("down")

        cluster.refab("restore", tmp_path / "monday", "--force")
        cluster.up()
        assert cluster.refab("logs", "1").stdout == "a secret\n"
        assert cluster.refab("doctor", check=False).returncode == 0


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_the_gateway_the_monitor_and_the_provisioner_start_afresh_without_losing_jobs(database_url, tmp_path):
    with LocalCluster(tmp_path / "home", NODE, env={"REFAB_DATABASE_URL": database_url}) as cluster:
        cluster.refab("users", "add", "ada")
        cluster.refab("run", "--", "echo", "kept")
        cluster.client.set_namespace("optics", max_stored="8K")
        cluster.refab("down")
        lost = ("gateway", "monitor", "provisioner")
        for service in lost:
            Databases(cluster.home / "data", database_url).delete(service)
        assert "database is missing or empty" in refused_up(cluster)
        assert "takes one of" in cluster.refab("backup", tmp_path / "rest", "--without", "gate", check=False).stderr

        cluster.refab("backup", tmp_path / "rest", *(f"--without={service}" for service in lost))
        cluster.refab("restore", tmp_path / "rest", "--force")
        cluster.up()
        assert "ada" not in cluster.refab("users", "list").stdout
        assert cluster.refab("logs", "1").stdout == "kept\n"
        wait_until(lambda: cluster.client.namespace_storage("optics").max_stored_bytes == 8192, "the limit's copy")
        assert cluster.refab("run", "--", "echo", "new").stdout == "new\n"
