"""Which of a store's writes SQLite syncs to disk."""

import asyncio

from sqlalchemy import MetaData

from refab_common.storage.database import Sqlite
from refab_common.storage.store import Commit, Store

FULL, NORMAL = 2, 1


def test_only_the_chosen_commit_is_unsynced_and_it_is_synced_before_step_records_are_read(tmp_path):
    async def modes_of_writes():
        database = Sqlite(tmp_path / "state.sqlite")
        await database.migrate((), MetaData(), {})
        store = Store(database, "worker:n1", {})
        await store.take_lease()
        trigger = "CREATE TEMP TRIGGER note AFTER UPDATE ON source BEGIN "
        trigger += "INSERT INTO modes SELECT synchronous FROM pragma_synchronous; END"
        for sql in ("CREATE TEMP TABLE modes (mode)", trigger):
            await database.run(lambda connection, sql=sql: connection.exec_driver_sql(sql))

        await store.commit(Commit(at=1, needs_sync=False))
        await store.commit(Commit(at=2))
        await store.step_records(0, 10)
        await store.commit(Commit(at=3, needs_sync=False))
        await store.step_records(0, 10)

        modes = await database.run(lambda connection: connection.exec_driver_sql("SELECT * FROM modes").scalars().all())
        await database.close()
        return modes

    assert asyncio.run(modes_of_writes()) == [NORMAL, FULL, NORMAL, FULL]
