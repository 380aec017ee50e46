"""Finds the jobs of an array that did not succeed, for another array that is to wait for it index by index."""

from refab_common.contracts.requests.scheduler import FindUnsuccessful, Unsuccessful
from refab_common.errors import Refused
from refab_common.indexes import MAX_RANGES, Indexes
from refab_scheduler.domain.queries.views import ArchiveRead, ArchiveViews, JobViews

ROWS_AT_ONCE = 1000


def start_unsuccessful(views: JobViews, query: FindUnsuccessful) -> ArchiveRead[Unsuccessful]:
    array = views.find(query.job)[0]
    number, dropped = array.id, array.dropped

    def read(archived: ArchiveViews) -> Unsuccessful:
        ranges = list(dropped.ranges)
        for state in ("failed", "cancelled"):
            last = -1
            while rows := archived.archive.jobs([number], (number, last), state, ROWS_AT_ONCE):
                ranges += [(row.position, row.position) for row in rows]
                last = rows[-1].position
        indexes = Indexes.of(ranges)
        if len(indexes.ranges) > MAX_RANGES:
            problem = f"over {MAX_RANGES} scattered jobs of the array {number} have already failed"
            raise Refused(f"{problem}, which is too many to wait for index by index; rescue that array first")
        return Unsuccessful(indexes=str(indexes))

    return read
