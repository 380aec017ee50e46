"""Two gateways that share a database and a file store count each namespace's files together."""

import asyncio
import hashlib
import os
import time
from contextlib import AsyncExitStack, aclosing
from types import SimpleNamespace

import pytest
from sqlalchemy import Engine, event

from refab_common.contracts.requests.accelerator import Files, FindUnusedFiles, Images, ListImages
from refab_common.contracts.requests.scheduler import Namespaces, NamespaceView
from refab_common.errors import StorageLimitReached
from refab_common.units import KIB, MIB
from refab_gateway import job_file_cleanup
from refab_gateway.filestore.environments import load_environment, store_environment
from refab_gateway.filestore.file_ownership import FileOwnership
from refab_gateway.filestore.quotas import StorageQuotas
from refab_gateway.filestore.store import JOB_FILES, FileStore
from refab_gateway.images import cleanup as image_cleanup
from refab_gateway.queries.storage_limits import copy_storage_limits
from refab_gateway.storage.database import GatewayDatabase
from refab_gateway.storage.stored_files import Uploader

ADA, BOB, EVE = Uploader("lab", "ada"), Uploader("lab", "bob"), Uploader("other", "eve")


async def nothing_is_in_use(query):
    if isinstance(query, ListImages):
        return Images(images=[], quarantined={})
    return Files(digests=query.digests if isinstance(query, FindUnusedFiles) else ())


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def with_gateways(request, tmp_path):
    """Runs a coroutine function with two gateways' backends. The namespace `lab` may store 1 MiB."""
    url = request.getfixturevalue("postgres_server").fresh_url() if request.param == "postgres" else None

    async def run(test):
        async with AsyncExitStack() as stack:
            backends = []
            for _ in range(2):
                database = await stack.enter_async_context(aclosing(GatewayDatabase(url, tmp_path)))
                await database.prepare()
                files = FileStore(None, tmp_path)
                parts = {"quotas": StorageQuotas(database, files), "file_ownership": FileOwnership(tmp_path, files)}
                backends.append(SimpleNamespace(files=files, ask=nothing_is_in_use, **parts))
            await backends[0].quotas.set_limit("lab", MIB)
            await backends[1].quotas.refresh()
            await test(*backends)

    return lambda test: asyncio.run(run(test))


async def upload(backend, uploader, data, kind="job-file", announced=True):
    async def chunks():
        for start in range(0, len(data), 32 * KIB):
            yield data[start : start + 32 * KIB]

    return (await backend.quotas.upload(uploader, kind, chunks(), len(data) if announced else 0)).digest


def test_two_gateways_cannot_both_use_the_last_room(with_gateways):
    async def test(*gateways):
        uploads = [upload(gateways[n % 2], ADA, bytes([n]) * 64 * KIB) for n in range(40)]
        results = await asyncio.gather(*uploads, return_exceptions=True)
        assert sum(isinstance(one, StorageLimitReached) for one in results) == 24
        assert len(await gateways[0].files.digests(JOB_FILES)) == 16
        assert (await gateways[1].quotas.totals())["lab"] == MIB

    with_gateways(test)


@pytest.mark.parametrize("announced", [True, False])
def test_an_upload_is_stopped_before_it_exceeds_the_limit_and_leaves_nothing(with_gateways, tmp_path, announced):
    sent = []

    async def chunks():
        while len(sent) < 1000:
            sent.append(32 * KIB)
            yield bytes(32 * KIB)

    async def test(gateway, _):
        with pytest.raises(StorageLimitReached, match="the namespace lab may store 1 MiB and stores"):
            await gateway.quotas.upload(ADA, "job-file", chunks(), 1000 * 32 * KIB if announced else 0)
        assert sum(sent) <= (32 * KIB if announced else MIB + 32 * KIB)
        assert (await gateway.quotas.totals())["lab"] == 0
        assert not [path for path in (tmp_path / "files").rglob("*") if path.is_file()]
        await upload(gateway, ADA, bytes(MIB if announced else MIB // 2), announced=announced)

    with_gateways(test)


def test_shared_content_counts_once_in_each_namespace_and_stays_until_the_last_frees_it(with_gateways):
    async def test(one, two):
        shared = await upload(one, ADA, b"s" * 100 * KIB)
        await upload(two, BOB, b"s" * 100 * KIB)
        await one.quotas.count_existing(EVE, [shared])
        await upload(one, ADA, b"tiny")
        assert await one.quotas.totals() == {"lab": 104 * KIB, "other": 100 * KIB}
        groups = (await two.quotas.describe("lab")).groups
        assert [(group.owner, group.stored_bytes) for group in groups] == [(None, 100 * KIB), ("ada", 4 * KIB)]

        assert (await job_file_cleanup.free_job_files(one, "lab", "ada", 3600)).files == 0
        assert (await job_file_cleanup.free_job_files(one, "lab", "ada", 0)).freed_bytes == 4 * KIB
        assert (await job_file_cleanup.free_job_files(two, "lab", None, 0)).freed_bytes == 100 * KIB
        assert await one.files.digests(JOB_FILES) == [shared]
        await job_file_cleanup.free_job_files(two, "other", "eve", 0)
        assert await one.files.digests(JOB_FILES) == []

    with_gateways(test)


def test_only_an_operator_frees_the_room_of_environments_and_their_files_stay(with_gateways):
    async def test(gateway, _):
        variables = {"DATA": "x" * 1020 * KIB}
        digest = await store_environment(gateway.files, gateway.quotas, ADA, variables)
        assert (await job_file_cleanup.free_job_files(gateway, "lab", "ada", 0)).files == 0
        with pytest.raises(StorageLimitReached):
            await store_environment(gateway.files, gateway.quotas, BOB, {"A": "b"})
        assert (await job_file_cleanup.free_job_files(gateway, "lab", None, 0)).files == 1
        await store_environment(gateway.files, gateway.quotas, BOB, {"A": "b"})
        assert await load_environment(gateway.files, digest) == variables

    with_gateways(test)


def test_the_sweeps_free_expired_files_unused_images_and_abandoned_uploads(with_gateways, monkeypatch):
    async def test(gateway, _):
        await upload(gateway, ADA, b"j" * 8 * KIB)
        await upload(gateway, ADA, b"i" * 16 * KIB, kind="image")
        await gateway.quotas.count(ADA, "job-file", {hashlib.sha256(b"never sent").hexdigest(): 32 * KIB})
        await gateway.quotas.count(ADA, "upload", {"of a gateway that crashed": 64 * KIB})
        for _ in range(2):
            await image_cleanup._sweep(gateway)
        await job_file_cleanup._sweep(gateway, retention=3600)
        assert (await gateway.quotas.totals())["lab"] == 104 * KIB
        await job_file_cleanup._sweep(gateway, retention=0)
        assert (await gateway.quotas.totals())["lab"] == 96 * KIB
        monkeypatch.setattr(job_file_cleanup, "time", SimpleNamespace(time=lambda: time.time() + 86400))
        await job_file_cleanup._sweep(gateway, retention=3600)
        assert (await gateway.quotas.totals())["lab"] == 0

    with_gateways(test)


def test_a_repeated_environment_and_a_namespace_without_a_limit_wait_for_no_statement(with_gateways):
    statements = []

    def note(connection, cursor, statement, *rest):
        statements.append(statement)

    async def test(gateway, _):
        await gateway.quotas.count_environment(ADA, "digest", 100)
        event.listen(Engine, "before_cursor_execute", note)
        try:
            await gateway.quotas.count_environment(ADA, "digest", 100)
            await upload(gateway, EVE, bytes(2 * MIB))
            assert not statements
            assert await gateway.quotas.totals() == {"lab": 4 * KIB, "other": 2 * MIB}
            assert statements
        finally:
            event.remove(Engine, "before_cursor_execute", note)

    with_gateways(test)


def test_a_sweep_spares_an_old_file_that_the_other_gateway_has_just_promised_to_a_client(with_gateways, tmp_path):
    async def test(first, second):
        promised, forgotten = [hashlib.sha256(data).hexdigest() for data in (b"a", b"b")]
        for data in (b"a", b"b"):
            await upload(first, ADA, data)
        for path in (tmp_path / "files" / JOB_FILES).iterdir():
            os.utime(path, (0, 0))

        assert await first.files.missing_job_files([promised]) == ()
        await job_file_cleanup._sweep(second, retention=3600)

        assert await first.files.missing_job_files([promised, forgotten]) == (forgotten,)

    with_gateways(test)


def test_the_copy_of_the_limits_follows_the_scheduler_although_a_gateway_is_slow(with_gateways):
    limits = {"optics": MIB}

    async def list_namespaces(query):
        views = [NamespaceView.model_construct(name=name, max_stored_bytes=most) for name, most in limits.items()]
        return Namespaces(namespaces=views)

    async def test(slow, fast):
        async def list_namespaces_and_be_overtaken(query):
            reply = await list_namespaces(query)
            limits["optics"] = 2 * MIB
            await copy_storage_limits(fast)
            return reply

        fast.ask = list_namespaces
        slow.ask = list_namespaces_and_be_overtaken
        await copy_storage_limits(slow)
        assert await fast.quotas.limits() == {"optics": 2 * MIB}  # The scheduler does not know the namespace `lab`.

    with_gateways(test)
