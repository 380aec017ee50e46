"""The search for jobs by name, from the newest backwards. One query looks at a bounded range of ids."""

import heapq
from collections.abc import Iterable

from refab_common.contracts.requests.scheduler import JobPage, ListJobs
from refab_common.contracts.watching import SearchJobs
from refab_scheduler.adapters.archive import SqlArchive
from refab_scheduler.domain.jobs.store import JobStore
from refab_scheduler.domain.model.jobs import Submission
from refab_scheduler.domain.queries.pages import fill_page
from refab_scheduler.domain.queries.views import ArchiveViews, JobViews

IDS_PER_SEARCH = 50_000


class Search:
    """One search, which has a page of unfinished submissions and a page of finished ones for the caller to merge."""

    def __init__(self, query: SearchJobs, store: JobStore) -> None:
        self._query = query
        self._store = store
        # One more than the limit, to learn whether there is another page.
        self._filters = ListJobs(state=query.state, user=query.user, namespace=query.namespace, limit=query.limit + 1)
        last = store.last_id_up_to(min(query.before or 2**62, store.counters.submission + 1) - 1)
        self._ids = range(max(1, last + 1 - IDS_PER_SEARCH), last + 1)

    def live_page(self, views: JobViews) -> JobPage:
        """The page of the unfinished submissions."""
        text = self._query.text.lower()
        named = (one for one in self._store.submissions.values() if one.id in self._ids and text in one.name.lower())
        return self._page(views, (one for one in named if views.matches(one, self._filters)))

    def finished_page(self, archive: SqlArchive) -> JobPage:
        return self._page(ArchiveViews(archive), archive.newest(self._filters, self._query.text, self._ids))

    def _page(self, views: ArchiveViews, found: Iterable[Submission]) -> JobPage:
        newest = heapq.nlargest(self._filters.limit, found, key=lambda submission: submission.id)
        older = str(self._ids.start) if self._ids.start > 1 else None
        return fill_page(map(views.job_of, newest), self._query.limit, older)
