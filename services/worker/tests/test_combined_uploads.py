"""Which results of Python calls share a file in the file store."""

import asyncio

from refab_common.contracts.jobs.python_call import LARGEST_RESULT, ResultLocation
from refab_common.errors import StorageLimitReached
from refab_worker.domain.notices import Exit, LauncherReported
from refab_worker.execution.python_calls import LARGEST_COMBINED_RESULT, CallResults, CombinedUploads


class Store(dict):
    async def store_file(self, job, digest, file):
        file.seek(0)
        if b"over the limit" in (content := file.read()):
            raise StorageLimitReached("the namespace has no room")
        self[digest] = content


def test_results_share_a_file_only_if_they_come_together_and_have_one_shape():
    store = Store()
    uploads = CombinedUploads(store)
    results = [("ann's", "1", b"first"), ("bob's", "2", b"second"), ("ann's", "3", b"third"), ("ann's", "4", b"later")]

    async def upload():
        together = [uploads.add(*result) for result in results[:3]]
        await together[0].task
        return [(await one.task, one.offset) for one in (*together, uploads.add(*results[3]))]

    places = asyncio.run(upload())

    for (digest, offset), (*_, content) in zip(places, results, strict=True):
        assert store[digest][offset : offset + len(content)] == content
    assert places[0][0] == places[2][0]
    assert len(store) == 3


def test_a_result_that_cannot_be_stored_fails_only_its_own_call(tmp_path):
    store = Store()
    large = b"x" * (LARGEST_COMBINED_RESULT + 1)
    (tmp_path / "2").write_bytes(b"in a file")
    (tmp_path / "4").write_bytes(large)
    (tmp_path / "5").write_bytes(large + b"over the limit")
    with (tmp_path / "6").open("wb") as too_large:
        too_large.truncate(LARGEST_RESULT + 1)
    results = {1: b"in the journal", **dict.fromkeys(range(2, 7))}  # The file of the third is missing.
    reports = []

    async def report():
        async with asyncio.TaskGroup() as tasks:
            queue = CallResults(tmp_path, store, CombinedUploads(store), tasks.create_task, reports.append)
            exits = tuple(Exit(ticket, 0, "exited", 0) for ticket in results)
            queue.report(LauncherReported(shift="runner", exited=exits), results, "1.1")

    asyncio.run(report())

    [reported] = reports
    failed = {one.ticket: one.outcome for one in reported.exited if one.outcome != "exited"}
    assert failed == {3: "cannot-write", 5: "storage-limit", 6: "cannot-write"}
    places = {ticket: ResultLocation.parse(place) for ticket, place in reported.call_results.items()}
    stored = {ticket: store[digest][offset : offset + size] for ticket, (digest, offset, size) in places.items()}
    assert stored == {1: b"in the journal", 2: b"in a file", 4: large}
