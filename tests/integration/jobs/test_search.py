"""The search for jobs and the paging of the archive, on both databases, against a plain filter of all jobs."""

import asyncio
from itertools import product

from sqlalchemy import insert

from refab_common.contracts.requests.scheduler import ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_common.storage.database import open_database
from refab_scheduler.adapters import archive, search
from refab_scheduler.app import Scheduler
from refab_scheduler.domain.queries.views import ArchiveViews

NAMES = ("Align", "realign", "100%", "a_b", "axb", "Übung")


def with_archive(cluster, database_url, folder, check):
    scheduler = cluster.parts["scheduler"]

    def fill_and_check(connection):
        for table in (archive.submissions, archive.jobs):
            connection.execute(insert(table), scheduler.rows[table.name])
        check(scheduler.core, archive.SqlArchive(connection), connection)

    async def run():
        database = open_database(database_url, "scheduler", folder)
        try:
            await database.migrate(Scheduler.migrations)
            await database.run(fill_and_check)
        finally:
            await database.close()

    asyncio.run(run())


def search_page(core, stored, query):
    one = search.Search(query, core.store)
    return one.start(core.views(stored))(ArchiveViews(stored))


def all_pages(ask):
    pages = [ask(None)]
    while pages[-1].next:
        pages.append(ask(pages[-1].next))
    return [job.id for page in pages for job in page.jobs]


def test_pages_hold_each_match_once_and_in_order(cluster, database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "IDS_PER_SEARCH", 7)
    cluster.add_node("n1")
    for number in range(30):
        spec = {"name": NAMES[number % 6], "hold": number % 5 == 0, "array": "1-3" if number % 4 == 0 else None}
        cluster.submit(runtime=1, exit_code=int(number % 7 == 0), owner=("ann", "bob")[number > 20], **spec)
    cluster.advance(100)
    whole, single = (cluster.views.page(ListJobs(fold=fold)).jobs for fold in (True, False))

    def check(core, stored, connection):
        states = (None, "failed", "held")
        for text, state, user in product(("", "ALIGN", "%", "a_b", "Übung"), states, (None, "bob")):
            query = {"text": text, "state": state, "user": user, "limit": 2}
            found = all_pages(lambda next, query=query: search_page(core, stored, SearchJobs(before=next, **query)))
            named = (job for job in reversed(whole) if text.lower() in job.name.lower())
            assert found == [job.id for job in named if state in (None, job.state) and user in (None, job.owner)]
        for state in states:
            query = {"state": state, "limit": 2}
            found = all_pages(lambda next, query=query: core.views(stored).page(ListJobs(after=next, **query)))
            assert found == [job.id for job in single if state in (None, job.state)]

    with_archive(cluster, database_url, tmp_path, check)


def test_a_page_deep_in_an_array_takes_no_more_work_than_the_first(cluster, tmp_path):
    cluster.add_node("n1")
    cluster.submit(runtime=1)
    cluster.advance(100)
    rows = cluster.parts["scheduler"].rows["jobs"]
    rows += [rows[0] | {"position": position} for position in range(1, 5000)]

    def check(core, stored, connection):
        def instructions(after, state):
            counted = []
            connection.connection.driver_connection.set_progress_handler(lambda: counted.append(1), 1)
            stored.jobs([1], (1, after), state, 10)
            return len(counted)

        first = instructions(0, None)
        assert max(instructions(4900, None), instructions(4900, "succeeded"), instructions(0, "failed")) < 3 * first

    with_archive(cluster, None, tmp_path, check)
