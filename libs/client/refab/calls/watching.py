"""Adds the client's methods that summarise the cluster and search for jobs."""

from itertools import islice

from refab.calls.attempts import AttemptCalls
from refab.connection import checked_limit, with_query
from refab.operations.jobs import LATEST_ATTEMPTS
from refab_common.contracts.api.watching import EventTypes, Overview
from refab_common.contracts.health import Health
from refab_common.contracts.requests.notifier import ChannelList, ChannelView, TestResult
from refab_common.contracts.requests.queue import QueueEntry, QueuePage
from refab_common.contracts.requests.scheduler import JobPage

__all__ = ["EventTypes", "Overview", "WatchingCalls"]


class WatchingCalls(AttemptCalls):
    """The part of `Client` behind `refab queue`, `refab top`, `refab doctor` and `refab notifications`."""

    def overview(self) -> Overview:
        return self._call(Overview, "/overview")

    def queue(
        self,
        *,
        user: str | None = None,
        namespace: str | None = None,
        name: str | None = None,
        limit: int | None = None,
    ) -> list[QueueEntry]:
        """Returns the unfinished jobs in the order in which they will start, or the first `limit` entries of that list.

        The jobs of an array that are in the same situation are one entry.
        """
        limit = checked_limit(limit)
        pages = self._pages(QueuePage, "/queue", user=user, namespace=namespace, name=name)
        return list(islice((entry for page in pages for entry in page.entries), limit))

    def health(self) -> Health:
        """Returns the facts that `refab doctor` judges. Only operators may ask."""
        return self._call(Health, "/health", retry_timeout=0)

    def notification_channels(self) -> list[ChannelView]:
        """Returns the channels that the option `notify_via` can name. The list is empty if none is set up."""
        return list(self._call(ChannelList, "/notifications/channels", retry_timeout=0).channels)

    def send_test_notification(self, channel: str, user: str | None = None) -> TestResult:
        """Sends a message to you or to another user at once. Only operators may."""
        return self._call(TestResult, "/notifications/test", {"channel": channel, "user": user}, retry_timeout=0)

    def search(
        self,
        text: str = "",
        *,
        state: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        before: str | None = None,
        limit: int = 50,
        all_attempts: bool = True,
    ) -> JobPage:
        """Finds jobs and arrays with the text in their name, the newest first. Pass `next` as `before` for more."""
        filters = {"text": text, "state": state, "user": user, "namespace": namespace}
        path = with_query("/search", **filters, before=before, limit=limit, max_attempts=LATEST_ATTEMPTS)
        page = self._call(JobPage, path)
        return JobPage(jobs=tuple(map(self._with_all_attempts, page.jobs)), next=page.next) if all_attempts else page
