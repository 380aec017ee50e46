"""`refab backup` and `refab restore`. The deployment's story is in tests/deployment."""

import asyncio
import gzip
import io
import os
import signal
import tarfile
import threading
import zlib
from contextlib import aclosing, suppress
from pathlib import Path

import asyncpg
import pytest
from compatibility import stored
from sqlalchemy.util import await_only, greenlet_spawn

from refab import Refused
from refab_cli.commands.operations import backup as commands
from refab_common.bus.wire import Numbering
from refab_common.contracts.events import AllocationReleased, ImageRemoved
from refab_common.contracts.output import Piece
from refab_common.errors import RefabError
from refab_common.runtime.service import APPLIED
from refab_common.settings import RuntimeSettings
from refab_common.storage.database import open_database
from refab_common.storage.formats import BACKUP_FORMAT
from refab_common.storage.store import Commit, Store
from refab_common.system.folders import remove_tree
from refab_common.system.retention import compress
from refab_gateway.storage import tables
from refab_gateway.storage.database import GatewayDatabase
from refab_monitor.output import OutputFiles, StreamFiles
from refab_ops.backup import archive
from refab_ops.backup.installation import Installation
from refab_ops.backup.restore import restore_backup
from refab_ops.backup.snapshot import open_snapshots, unapplied_events
from refab_ops.local_cluster.cluster import processes
from refab_ops.local_cluster.home import HomePaths
from refab_ops.local_cluster.store_versions import check_home, migrations_of
from refab_ops.services import SERVICES
from support.cluster import LocalCluster
from support.deployment.restoring import NODE, back_up_and_restore_under_the_worker
from support.jobs.folders import nest
from support.waiting import wait_until

pytestmark = pytest.mark.heavy


class Local(LocalCluster):
    def back_up(self, path):
        self.refab("backup", path)
        assert path.stat().st_mode & 0o777 == 0o600

    def restore(self, path, *options):
        return self.refab("restore", path, *options, check=False)

    def lose_the_services(self):
        for process in processes(self.home):
            if not process.name.startswith("worker:") and process.name not in ("workflow", "provisioner"):
                os.kill(process.pid, signal.SIGKILL)
        wait_until(lambda: sum(bool(one.pid) for one in processes(self.home)) == 1, "the worker alone to be left")


@pytest.mark.timeout(400)
def test_a_running_cluster_is_backed_up_and_restored_under_its_worker(tmp_path):
    with Local(tmp_path / "home", NODE) as site:
        back_up_and_restore_under_the_worker(site, tmp_path)


# The snapshot


class Writer:
    """A service's store, written by hand."""

    @classmethod
    async def start(cls, settings, name):
        self = cls()
        self.database = open_database(settings.database_url, name, settings.folder_of(name))
        await self.database.migrate(())
        self.store = Store(self.database, name, {})
        self.numbering = Numbering((await self.store.take_lease()).source)
        return self

    async def commit(self, *events, applied=None):
        packets = self.numbering.pack(0, [(event, "") for event in events])
        records = {(APPLIED, source): str(number) for source, number in (applied or {}).items()}
        await self.store.commit(Commit(at=0, last_number=self.numbering.last, records=records, packets=packets))


async def look(settings):
    """What the scheduler had applied of the accelerator's events, what it had not, and how many there were."""

    def take():
        with open_snapshots(Installation(settings, None, None)) as (_, copies):
            reader, writer = copies["scheduler"], copies["accelerator"]
            late = [event.data["image"] for event in unapplied_events(reader, copies)]
            return reader.records(APPLIED).get(writer.source, 0), late, writer.last_number

    return await greenlet_spawn(take)


def test_a_snapshot_under_load_loses_no_event_and_has_no_effect_without_its_cause(database_url, tmp_path):
    settings = RuntimeSettings(data_dir=tmp_path, database_url=database_url)
    begun, stop, turns = threading.Event(), threading.Event(), []

    async def answer_each_other():
        scheduler, accelerator = [await Writer.start(settings, name) for name in ("scheduler", "accelerator")]
        while not stop.is_set():
            await accelerator.commit(
                ImageRemoved(image=str(len(turns) + 1)), applied={scheduler.numbering.source: len(turns)}
            )
            await scheduler.commit(
                AllocationReleased(allocation="a1"), applied={accelerator.numbering.source: len(turns)}
            )
            turns.append(begun.set())
            await asyncio.sleep(0.001)
        for writer in (scheduler, accelerator):
            await writer.database.close()

    (writing := threading.Thread(target=asyncio.run, args=[answer_each_other()])).start()
    try:
        assert begun.wait(60)
        for _ in range(5):
            applied, late, last = asyncio.run(look(settings))
            assert late == [str(number) for number in range(applied + 1, last + 1)]
            assert 1 <= len(late) <= 2
            wait_until(lambda last=last: len(turns) > last, "the services to go on")
    finally:
        stop.set()
        writing.join()


def test_a_service_that_has_fallen_behind_the_outboxes_is_named(tmp_path):
    async def steps():
        settings = RuntimeSettings(data_dir=tmp_path)
        _, accelerator = [await Writer.start(settings, name) for name in ("scheduler", "accelerator")]
        await accelerator.commit(ImageRemoved(image="gone"))
        await accelerator.store.prune_outbox(confirmed=1, before=1)
        with pytest.raises(Refused, match="the scheduler has yet to read events that the accelerator no longer keeps"):
            await look(settings)

    asyncio.run(steps())


def test_a_deep_tree_of_an_images_sources_is_backed_up_and_restored(tmp_path, monkeypatch):
    home = stored.unpack(stored.FOLDER / "format-1/home", tmp_path / "home")
    (sources := home / "local/images/deep").mkdir(parents=True)
    nest(sources, 1500)
    try:
        monkeypatch.setenv("REFAB_HOME", str(home))
        commands.backup(copy := tmp_path / "copy")
        monkeypatch.setenv("REFAB_HOME", str(other := tmp_path / "other"))
        commands.restore(copy, next_id=100)
        assert (other / "local/images/deep" / ("d/" * 1500) / "file").read_text() == "deep"
    finally:
        remove_tree(tmp_path)  # pytest's own removal would exceed the limit on recursion.


def test_rotated_and_expired_output_comes_back_as_it_was(tmp_path, monkeypatch):
    def readings(home):
        files = OutputFiles(home / "data/monitor/output", segment_bytes=4)
        return [files.read(files.path("1", 2, "stdout"), offset, 100) for offset in (0, 4, 10, 20)]

    home = stored.unpack(stored.FOLDER / "format-1/home", tmp_path / "home")
    files = OutputFiles(home / "data/monitor/output", segment_bytes=4)
    for offset in (0, 20):
        files.store(
            [(Piece(job="1", attempt=2, stream="stdout", offset=offset, size=10, after_gap=True), b"0123456789")]
        )
    StreamFiles(live := files.path("1", 2, "stdout")).drop_to(4, "expired")
    compress(Path(f"{live}.rotated/4-8"))
    os.utime(live, (1000, 1000))

    monkeypatch.setenv("REFAB_HOME", str(home))
    commands.backup(copy := tmp_path / "copy")
    with pytest.raises(Refused, match="exists"):
        commands.backup(copy)
    monkeypatch.setenv("REFAB_HOME", str(other := tmp_path / "other"))
    with pytest.raises(RefabError, match="give a higher --next-id"):
        commands.restore(copy, next_id=3)
    commands.restore(copy, next_id=100)

    assert readings(other) == readings(home)
    assert [getattr(found, "end", found) for found, _ in readings(other)] == [4, b"456789", 20, b"0123456789"]
    assert (other / live.relative_to(home)).stat().st_mtime == 1000


def test_nothing_starts_after_an_interrupted_restore_until_it_is_run_again(database_url, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    async def start(name, data):
        settings = RuntimeSettings(data_dir=data, database_url=database_url)
        database = open_database(database_url, name, settings.folder_of(name))
        try:
            await database.migrate(migrations_of(name))
        finally:
            await database.close()

    home, backup = HomePaths(tmp_path / "home"), stored.FOLDER / "format-1/backup.tar.gz"
    data = tmp_path / "a-container" if database_url else home.data
    monkeypatch.setenv("REFAB_HOME", str(home.root))
    monkeypatch.setenv("REFAB_DATABASE_URL", database_url or "")
    with monkeypatch.context() as patched:
        patched.setattr(Path, "rename", interrupt)
        with pytest.raises(KeyboardInterrupt):
            commands.restore(backup)

    for refused in (
        *(lambda name=name: asyncio.run(start(name, data)) for name in SERVICES),
        lambda: RuntimeSettings(data_dir=home.data).folder_of("gateway"),
        lambda: check_home(home),
        lambda: commands.backup(tmp_path / "copy"),
    ):
        with pytest.raises(RefabError, match="has not finished"):
            refused()
    commands.restore(backup, force=True)
    check_home(home)
    for name in SERVICES:
        asyncio.run(start(name, data))


def test_users_move_from_old_files_to_postgres_to_sqlite_wherever_the_gateway_kept_them(
    postgres_server, tmp_path, monkeypatch
):
    def rows(home, url):
        async def read():
            async with aclosing(GatewayDatabase(url, tmp_path / home / "data/gateway")) as database:
                await database.prepare()
                kept = set(tables.metadata.sorted_tables) - {tables.state, tables.audit_log}  # A restore changes those.
                return await database.run(lambda one: {t.name: sorted(one.execute(t.select())) for t in kept})

        return asyncio.run(read())

    def run(command, file, home, url, **options):
        monkeypatch.setenv("REFAB_HOME", str(tmp_path / home))
        monkeypatch.setenv("REFAB_DATABASE_URL", url or "")
        command(tmp_path / file, **options)

    first, second = postgres_server.fresh_url(), postgres_server.fresh_url()
    run(commands.restore, stored.FOLDER / "busy-1/backup.tar.gz", "a", first)
    wanted = rows("a", None)  # This gateway was never given the URL that the other services have.
    assert [len(wanted[name]) for name in ("users", "tokens", "enrolments", "join_token_uses")] == [2, 1, 2, 1]

    run(commands.backup, "one", "a", first)
    run(commands.restore, "one", "b", second)
    assert rows("b", second) == wanted
    run(commands.backup, "two", "b", second)
    run(commands.restore, "two", "c", None)
    assert rows("c", None) == wanted

    for path in (tmp_path / "c/data/gateway").glob("state.sqlite*"):
        path.unlink()
    with pytest.raises(RefabError, match="the gateway's database is missing or empty"):
        run(commands.backup, "three", "c", None)
    (tmp_path / "c/data/gateway/state.sqlite").write_bytes(b"not a database" * 1000)
    run(commands.restore, "two", "c", None, force=True)
    assert rows("c", None) == wanted

    run(commands.restore, stored.FOLDER / "format-1/backup.tar.gz", "b", second, force=True)
    assert (len((older := rows("b", second))["tokens"]), older["enrolments"]) == (1, [])
    assert older["tokens"] != wanted["tokens"]


def test_a_backup_leaves_no_transaction_open_in_an_empty_database(postgres_server, tmp_path, monkeypatch):
    """PostgreSQL would end it after five idle seconds, and a longer backup would then fail."""
    monkeypatch.setenv("REFAB_HOME", str(tmp_path))
    monkeypatch.setenv("REFAB_DATABASE_URL", url := postgres_server.fresh_url())
    name = url.rpartition("/")[2].format(service="gateway")

    async def fetch(*query):
        connection = await asyncpg.connect(postgres_server.dsn())
        try:
            return await connection.fetchval(*query)
        finally:
            await connection.close()

    asyncio.run(fetch(f"CREATE DATABASE {name}"))

    def count_idle_transactions():
        with open_snapshots(Installation.from_environment()):
            query = "SELECT count(*) FROM pg_stat_activity WHERE datname = $1 AND state = 'idle in transaction'"
            return await_only(fetch(query, name))

    assert asyncio.run(greenlet_spawn(count_idle_transactions)) == 0


def test_the_url_of_one_service_is_refused(monkeypatch):
    monkeypatch.setenv("REFAB_DATABASE_URL", "postgresql://127.0.0.1/refab_scheduler")
    with pytest.raises(RefabError, match=r"put \{service\} in the name"):
        Installation.from_environment()


# Files that are refused


def made(*members, **changes):
    """With checksums that match, as someone who altered it with care would leave them."""
    fields = {"format": 1, "release": "0", "taken_at": 0, "folder_format": 1, "last_job": 0}
    manifest = archive.Manifest(**fields | {"revisions": {"scheduler": ["runtime_1", "scheduler_1"]}} | changes)
    with archive.writing(file := io.BytesIO(), manifest) as writer:
        for name in ("data/gateway/accounts.json", *members):
            writer.add_bytes(name, b"the content")
    return file.getvalue()


def with_a_link():
    link = tarfile.TarInfo("data/gateway/files")
    link.type, link.linkname = tarfile.SYMTYPE, "../.."
    plain = gzip.decompress(made())
    return gzip.compress(plain[:1024] + link.tobuf() + plain[1024:])


def refusal_of(content, folder):
    home = HomePaths(folder / "home")
    installation = Installation(RuntimeSettings(data_dir=home.data), home, None)
    with pytest.raises(RefabError) as raised:
        asyncio.run(greenlet_spawn(restore_backup, installation, io.BytesIO(content), "it", True, None))
    assert list(folder.iterdir()) == []
    return str(raised.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: b"", "not a backup"),
        (lambda: b"nodes: []\n", "not a backup"),
        (lambda: made()[:-1], "cut off"),
        (lambda: gzip.compress(gzip.decompress(made())[:2048]), "cut off"),
        (lambda: gzip.compress(gzip.decompress(made()).replace(b"the content", b"the CONTENT")), "checksums"),
        (lambda: made(format=BACKUP_FORMAT + 1), "newer Refab"),
        (lambda: made(folder_format=2), "newer Refab"),
        (lambda: made(revisions={"scheduler": ["runtime_1", "scheduler_999"]}), "newer Refab"),
        (lambda: made(revisions={}), "no scheduler"),
        (lambda: made("data/gateway/a/../../../../escaped"), "leads elsewhere"),
        (lambda: made("/data/gateway/escaped"), "leads elsewhere"),
        (lambda: made("data/monitor/output/1/1-1.stdout.dropped/escaped"), "does not belong"),
        (lambda: made("data/worker.n1/state.sqlite"), "does not belong"),
        (lambda: made("data/gateway/accounts.json"), "does not belong"),
        (with_a_link, "is a link"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path, content, said):
    assert said in refusal_of(content(), tmp_path)


def test_no_cut_and_no_changed_byte_goes_unnoticed(tmp_path):
    whole = made()
    for at in range(10, len(whole), 3):  # The first ten say only when and where it was compressed.
        refusal_of(whole[:at], tmp_path)
        altered = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        with suppress(OSError, EOFError, zlib.error):
            if gzip.decompress(altered) == gzip.decompress(whole):
                continue
        refusal_of(altered, tmp_path)
