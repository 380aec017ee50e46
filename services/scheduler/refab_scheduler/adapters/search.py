"""The search for jobs by name, from the newest backwards. One query looks at a bounded range of ids."""

import heapq
from collections.abc import Iterable
from typing import cast

from refab_common.contracts.requests.scheduler import JobPage, ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_scheduler.adapters.archive import SqlArchive
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.queries.pages import fill_page, merge_pages
from refab_scheduler.domain.queries.views import ArchiveRead, ArchiveViews, JobViews

IDS_PER_SEARCH = 50_000


class Search:
    """One search, which merges a page of unfinished submissions with a page of finished ones."""

    def __init__(self, query: SearchJobs, store: JobStore) -> None:
        self._query = query
        self._store = store
        # One more than the limit, to learn whether there is another page.
        self._filters = ListJobs(state=query.state, user=query.user, namespace=query.namespace, limit=query.limit + 1)
        last = store.last_id_up_to(min(query.before or 2**62, store.counters.submission + 1) - 1)
        self._ids = range(max(1, last + 1 - IDS_PER_SEARCH), last + 1)

    def start(self, views: JobViews) -> ArchiveRead[JobPage]:
        text = self._query.text.lower()
        named = (one for one in self._store.submissions.values() if one.id in self._ids and text in one.name.lower())
        live = self._page(views, (one for one in named if views.matches(one, self._filters)))
        return lambda archived: merge_pages(live, self._finished_page(archived), self._query.limit, newest_first=True)

    def _finished_page(self, views: ArchiveViews) -> JobPage:
        return self._page(views, cast(SqlArchive, views.archive).newest(self._filters, self._query.text, self._ids))

    def _page(self, views: ArchiveViews, found: Iterable[Submission]) -> JobPage:
        newest = heapq.nlargest(self._filters.limit, found, key=lambda submission: submission.id)
        older = str(self._ids.start) if self._ids.start > 1 else None
        return fill_page(map(views.job_of, newest), self._query.limit, older)
