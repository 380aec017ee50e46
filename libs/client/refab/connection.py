"""Finds the cluster, and offers the kinds of request on which the client's methods are built.

`refab submit` uses this module without the contracts, which are slow to import.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Self, SupportsIndex, TypeVar
from urllib.parse import quote, urlencode

from refab.home import Address, is_supervised, local_address, refab_home, saved_login
from refab.job_token import explain_missing_job_token, find_job_gateway, has_own_cluster, job_token
from refab.transport import Authority, BaseTransport, Body, Retries, Transport
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.escaped_bytes import escape_bytes
from refab_common.job_options.value_types import HasId, JobOrId
from refab_common.names import TOKEN_PREFIX

if TYPE_CHECKING:
    from refab_common.contracts.base import Model

Reply = TypeVar("Reply", bound="Model")
Result = TypeVar("Result")
AnyTransport = TypeVar("AnyTransport", bound=BaseTransport)

CALL_RETRY_TIMEOUT = 20.0
"""For how many seconds an ordinary call is repeated while the cluster is unreachable."""
WATCH_RETRY_TIMEOUT = 60.0
"""For how many seconds a call that waits for jobs or follows a stream is repeated."""


class Request:
    """One HTTP request that an operation wants sent. It is a POST, or a GET if there is no body.

    `patience` is for how many seconds the request may wait at the gateway.
    """

    def __init__(
        self, path: str, body: Body = None, retry_timeout: float = CALL_RETRY_TIMEOUT, patience: float = 0
    ) -> None:
        self.method = "GET" if body is None else "POST"
        self.path = path
        self.body = body
        self.retry_timeout = retry_timeout
        self.patience = patience


Operation = Generator[Request, bytes, Result]
"""A generator that yields requests and returns a result, but sends nothing itself, so both clients can perform it.

The client sends each request, and resumes the generator with the reply's body, or raises the RefabError inside it.
"""


def call(
    reply: type[Reply], path: str, body: object = None, retry_timeout: float = CALL_RETRY_TIMEOUT, patience: float = 0
) -> Operation[Reply]:
    """The operation of one JSON request. Fields that a newer gateway adds to the reply are ignored."""
    answer = yield Request(path, None if body is None else json.dumps(body).encode(), retry_timeout, patience)
    return reply.model_validate_json(answer, extra="ignore")


def upload(path: Path, route: str = "/files") -> Operation[None]:
    with path.open("rb") as file:
        yield Request(route, file)


class BaseConnection(Generic[AnyTransport]):
    """The base of the blocking and the asynchronous client. It owns the address, the token and the transport."""

    _transport: AnyTransport

    def __init__(
        self, url: str | None = None, token: str | None = None, ca: str | os.PathLike[str] | None = None
    ) -> None:
        """What is not given comes from REFAB_URL, REFAB_TOKEN and REFAB_TLS_CA, the login, or the local cluster.

        Inside a job, the job's own token comes last. It goes only to the job's gateway, and a saved token goes only to
        the URL that it was saved with. `url` may name several gateways of one cluster, joined by commas.
        """
        is_url_given = bool(url)
        url = url or os.environ.get("REFAB_URL")
        inherited = os.environ.get("REFAB_TOKEN", "")
        # REFAB_TOKEN is also a setting of the gateway. So without a URL, it counts only if it is a user's token.
        token = token or (inherited if url or inherited.startswith(TOKEN_PREFIX) else "")
        if "REFAB_JOB_ID" in os.environ and not is_url_given and not has_own_cluster(url, token):
            if job_token():
                self._use_job_gateway(token or job_token(), ca)
                return
            if url or not (refab_home() / "client.json").exists():
                raise explain_missing_job_token()
        advice = "check the URL (REFAB_URL, or the one that you logged in to), and that its gateway runs"
        is_running = False
        saved = None if url and token else saved_login()
        if url:
            saved = saved._replace(url=url.rstrip("/")) if saved and saved.includes(url) else Address(url, "", None)
        elif not saved:
            saved = local_address()
            is_running = is_supervised()
            advice = "start it with `refab up --detach`; if it is up, its logs are in REFAB_HOME"
        self.token = (token or saved.token).strip()
        self.ca = os.fspath(ca) if ca else os.environ.get("REFAB_TLS_CA") or saved.ca
        self._transport = self._new_transport(saved.url, advice, is_running, self.ca)

    @property
    def url(self) -> str:
        """The URL of the gateway that the client is using."""
        return self._transport.endpoint.url

    @property
    def urls(self) -> tuple[str, ...]:
        """The URLs of all the gateways that the client was given."""
        return tuple(endpoint.url for endpoint in self._transport.endpoints)

    def _use_job_gateway(self, token: str, ca: str | os.PathLike[str] | None) -> None:
        gateway = find_job_gateway()
        authority = os.fspath(ca) if ca else gateway.authority
        self.token = token.strip()
        self.ca = authority if isinstance(authority, str) else None
        advice = "check that the gateway runs, and the setting REFAB_GATEWAY_URLS of this node's worker"
        self._transport = self._new_transport(gateway.url, advice, True, authority)

    def _new_transport(self, url: str, advice: str, is_running: bool, authority: Authority) -> AnyTransport:
        raise NotImplementedError


class Connection(BaseConnection[Transport]):
    """The base of `Client` and of each group of its methods."""

    def _new_transport(self, url: str, advice: str, is_running: bool, authority: Authority) -> Transport:
        return Transport(url, self.token, advice, is_running, authority)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def _perform(self, operation: Operation[Result]) -> Result:
        """Sends the operation's requests one after another, and returns its result."""
        try:
            request = next(operation)
            while True:
                try:
                    answer = self._transport.call(
                        request.method,
                        request.path,
                        request.body,
                        retry_timeout=request.retry_timeout,
                        patience=request.patience,
                    )
                except RefabError as error:
                    request = operation.throw(error)
                else:
                    request = operation.send(answer)
        except StopIteration as end:
            result: Result = end.value
            return result
        finally:
            operation.close()

    def _call(
        self, reply: type[Reply], path: str, body: object = None, retry_timeout: float = CALL_RETRY_TIMEOUT
    ) -> Reply:
        """Sends a GET, or a POST if there is a body. Fields that a newer gateway adds to the reply are ignored."""
        return self._perform(call(reply, path, body, retry_timeout))

    def _pages(self, reply: type[Reply], path: str, **query: object) -> Iterator[Reply]:
        """Yields every page of a list. Each page's `next` says where the following one begins."""
        after = None
        while True:
            page = self._call(reply, with_query(path, **query, after=after))
            yield page
            if not (after := page.next):  # type: ignore[attr-defined]
                return

    def _resumable_lines(
        self, path: Callable[[], str], retry_timeout: float, only_until_first_line: bool = False
    ) -> Iterator[bytes]:
        """Yields a stream's lines. If the stream breaks, it asks `path` where to go on, and requests that.

        A stream that cannot be resumed in the middle sets `only_until_first_line`.
        """
        retries = Retries(self._transport, retry_timeout, only_until_first_line)
        while True:
            try:
                for line in self._transport.lines(path()):
                    if line:
                        yield line
                    retries.note_line(line)
                return
            except Unreachable as error:
                pause = retries.pause_or_raise(error)
            time.sleep(pause)


def checked_id(id: JobOrId) -> str:
    """Returns a job's id in its normal form, or raises BadInput if it is not one."""
    from refab_common.contracts.jobs import job_id, parse_job_id

    return job_id(*parse_job_id(id.id if isinstance(id, HasId) else str(id)))


def checked_limit(limit: int | None) -> int | None:
    """Returns a limit on the length of a list as `islice` takes it, or raises BadInput if it is not one."""
    if limit is None:
        return None
    if not isinstance(limit, SupportsIndex) or limit < 0:
        raise BadInput(f"{limit!r} is not a limit; give a whole number that is 0 or more, or None for all entries")
    return min(limit, sys.maxsize)


def new_key() -> str:
    """Returns an idempotency key, by which the cluster recognises a request that is repeated."""
    return os.urandom(16).hex()


def path_segment(name: str) -> str:
    return quote(name, safe="", errors="replace")


def with_query(path: str, **values: object) -> str:
    """Returns the path with a query string of the values that are not None."""
    given = {name: value for name, value in values.items() if value is not None}
    given |= {name: escape_bytes(value) for name, value in given.items() if isinstance(value, str)}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}"
