"""Adds the client's methods that summarise the cluster and search for jobs."""

from refab.connection import Connection, with_query
from refab_common.contracts.api.watching import EventTypes, Overview
from refab_common.contracts.health import Health
from refab_common.contracts.requests.scheduler import JobPage

__all__ = ["EventTypes", "Overview", "WatchingCalls"]


class WatchingCalls(Connection):
    """The part of `Client` behind `refab top` and `refab doctor`."""

    def overview(self) -> Overview:
        return self._call(Overview, "/overview")

    def health(self) -> Health:
        """Returns the facts that `refab doctor` judges. Only operators may ask."""
        return self._call(Health, "/health", retry_timeout=0)

    def search(
        self,
        text: str = "",
        *,
        state: str | None = None,
        user: str | None = None,
        namespace: str | None = None,
        before: str | None = None,
        limit: int = 50,
    ) -> JobPage:
        """Finds jobs and arrays with the text in their name, the newest first. Pass `next` as `before` for more."""
        filters = {"text": text, "state": state, "user": user, "namespace": namespace}
        return self._call(JobPage, with_query("/search", **filters, before=before, limit=limit))
