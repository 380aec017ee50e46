"""Sends HTTP requests to the gateway over reused connections, and retries them while the cluster restarts.

`Transport` uses `http.client` directly, because importing urllib3 would make every command start noticeably later.
The other classes here do no I/O, and the asynchronous transport in `refab.aio` uses them too.
"""

import base64
import ipaddress
import json
import os
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from ssl import SSLCertVerificationError, SSLContext, SSLError, create_default_context
from typing import BinaryIO
from urllib.parse import SplitResult, unquote, urlsplit

from refab.home import split_urls
from refab_common.errors import BadInput, RefabError, Unreachable, error_for

FIRST_CONTACT_SECONDS = 3.0
"""How long to try a cluster that has never answered. It is more likely to be stopped than to be restarting."""
SILENCE_SECONDS = 20.0
"""A connection on which nothing arrives for this long is given up."""
LONGEST_PAUSE = 60
"""The most seconds that the client waits after one reply that tells it to slow down (HTTP 429)."""
RATE_LIMIT_SECONDS = 600.0
"""For how long in all it repeats a request that gets such replies."""

Body = bytes | BinaryIO | None
Authority = str | bytes | None
"""The certificate authority to trust: its file, its certificates as DER, or None for the system's authorities."""
IdleConnections = list[tuple[int, "Endpoint", HTTPConnection]]
"""Each connection with the id of the process that used it, and the gateway that it leads to."""


class Endpoint:
    """How to reach one gateway. It never changes, so threads can share it."""

    def __init__(self, url: str) -> None:
        try:
            self.address = urlsplit(url)
            self.is_tls = self.address.scheme == "https"
            self.port = self.address.port or (443 if self.is_tls else 80)
            self.host = (self.address.hostname or "").encode("idna").decode()
            if self.address.scheme not in ("http", "https") or not self.host or not _is_ascii_without_spaces(url):
                raise ValueError
        except ValueError:
            raise BadInput(f"{url!r} is not a gateway's URL; write it like https://refab.example.org:8400") from None
        self.url = url
        self.prefix = f"{self.address.path.rstrip('/')}/api/v1"
        self.proxy = None if _is_loopback(self.host) else _proxy_for(self.address)


class BaseTransport:
    """The base of the blocking and the asynchronous transport. It knows the gateways, and what their failures mean.

    It turns the gateway's error replies into our exceptions, and a failure of the network into `Unreachable`, whose
    message ends with `advice`. If it is given several gateways, it uses one until that fails, and then the next.
    """

    def __init__(self, url: str, token: str, advice: str, is_running: bool, authority: Authority = None) -> None:
        """`is_running` says that the cluster is known to be up, so that silence is taken for a restart."""
        self.endpoints = [Endpoint(one) for one in split_urls(url)]
        self.endpoint = self.endpoints[0]
        """The gateway that the next request goes to."""
        if not _is_ascii_without_spaces(token):
            raise BadInput("the token holds spaces or characters that are not ASCII; check REFAB_TOKEN")
        self._url = url
        self._advice = advice
        self._tls = client_context(authority) if any(one.is_tls for one in self.endpoints) else None
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        self._headers["User-Agent"] = "refab"  # Without one, the gateway answers as it does to the first release.
        self._is_known_to_run = is_running

    def _fail_over(self, failed: Endpoint) -> None:
        """Many requests may fail on one gateway at once, and all of them move on to the same next one."""
        self.endpoint = self.endpoints[(self.endpoints.index(failed) + 1) % len(self.endpoints)]

    def is_worth_waiting(self, unreachable_since: float, retry_timeout: float) -> bool:
        limit = retry_timeout if self._is_known_to_run else min(retry_timeout, FIRST_CONTACT_SECONDS)
        return time.monotonic() - unreachable_since < limit

    def _refusal(self, status: int, body: bytes) -> RefabError:
        try:
            error = error_for(**json.loads(body)["error"])
        except (ValueError, LookupError, TypeError):
            return Unreachable(f"{self._url} answers with HTTP {status}, not as Refab does; {self._advice}")
        self._is_known_to_run = True
        return error

    def _network_failure(self, error: BaseException) -> RefabError:
        if isinstance(error, SSLCertVerificationError):
            return RefabError(
                f"{self._url} is not trusted ({error.verify_message}); use a name that its certificate has, "
                "and give its authority's certificate in REFAB_TLS_CA, or to `refab login URL --ca FILE` or "
                "`refab nodes join URL --ca FILE`"
            )
        if isinstance(error, SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return RefabError(f"{self._url} does not speak TLS; check the URL's scheme and port")
        cause = getattr(error, "strerror", None) or ("timed out" if isinstance(error, TimeoutError) else "cut off")
        if isinstance(error, ConnectionError) and error.errno:
            cause = os.strerror(error.errno)  # asyncio's own text says only that the call failed.
        return Unreachable(f"the cluster at {self._url} does not answer ({cause}); {self._advice}")


class Retries:
    """Decides when to repeat one request or stream while the cluster is unreachable, and when to give up."""

    def __init__(self, transport: BaseTransport, timeout: float, only_until_first_line: bool = False) -> None:
        """A stream that cannot be resumed in the middle sets `only_until_first_line`."""
        self._transport = transport
        self._timeout = timeout
        self._only_until_first_line = only_until_first_line
        self._last_contact = time.monotonic()
        self._pause = 0.02
        self._untried_gateways = len(transport.endpoints) - 1

    def note_line(self, line: bytes) -> None:
        """Starts the timeout again, because a line of the stream has arrived."""
        self._last_contact = time.monotonic()
        if line and self._only_until_first_line:
            self._timeout = 0

    def pause_or_raise(self, error: Unreachable) -> float:
        """Returns the seconds to wait before the next try."""
        if self._timeout and self._untried_gateways:  # One frozen gateway can use up the whole timeout.
            self._untried_gateways -= 1
        elif not self._transport.is_worth_waiting(self._last_contact, self._timeout):
            raise error
        self._pause = min(self._pause * 2, 0.25)
        return self._pause


class RateLimitRetries:
    """Decides when to repeat one request that the gateway answers with HTTP 429, and when to give up."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + RATE_LIMIT_SECONDS
        self._has_warned = False

    def pause_or_raise(self, status: int, retry_after: str, refusal: RefabError) -> float:
        """Returns the seconds to wait before the next try. A refusal with any other status is raised."""
        if status != 429 or time.monotonic() > self._deadline:
            raise refusal
        asked = retry_after[:9]
        pause = min(max(int(asked), 1), LONGEST_PAUSE) if asked.isdecimal() else 1
        if pause > 1 and not self._has_warned:
            import logging  # `refab submit` starts sooner without it.

            self._has_warned = True
            logging.getLogger(__name__).warning("refab: waiting for the gateway: %s", refusal)
        return pause


class LineSplitter:
    """Splits the chunks of a JSON Lines stream into lines, and raises the error with which a stream may end."""

    def __init__(self) -> None:
        self._rest = b""

    def split(self, chunk: bytes) -> Iterator[bytes]:
        *complete_lines, self._rest = (self._rest + chunk).split(b"\n")
        for line in complete_lines:
            if line.startswith(b'{"error":'):
                raise error_for(**json.loads(line)["error"])
            yield line


class Transport(BaseTransport):
    """The HTTP layer of one blocking client. It owns a pool of idle connections, which any thread can take from."""

    def __init__(self, url: str, token: str, advice: str, is_running: bool, authority: Authority = None) -> None:
        super().__init__(url, token, advice, is_running, authority)
        self._idle: IdleConnections = []
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def call(self, method: str, path: str, body: Body = None, *, retry_timeout: float, patience: float = 0) -> bytes:
        """Returns the reply's body. The request is repeated while the cluster is unreachable, so that must be safe.

        `patience` is for how many seconds the gateway may rightly be silent, because the request waits for a change.
        """
        retries = Retries(self, retry_timeout)
        while True:
            try:
                with self._exchange(method, path, body, patience) as response:
                    return response.read()
            except Unreachable as error:
                pause = retries.pause_or_raise(error)
            time.sleep(pause)

    def lines(self, path: str) -> Iterator[bytes]:
        """Yields the lines of a JSON Lines stream, without retrying. The gateway sends blank lines to keep it alive."""
        with self._exchange("GET", path, None) as response:
            splitter = LineSplitter()
            while chunk := response.read1(1 << 20):
                yield from splitter.split(chunk)

    def chunks(self, path: str) -> Iterator[bytes]:
        """Yields the bytes of a download, without retrying. A download that is cut off raises Unreachable."""
        with self._exchange("GET", path, None) as response:
            while chunk := response.read(1 << 20):
                yield chunk

    @contextmanager
    def _exchange(self, method: str, path: str, body: Body, patience: float = 0) -> Iterator[HTTPResponse]:
        """Yields a successful response. Its connection returns to the pool if the body has been read to its end."""
        retries = RateLimitRetries()
        untried = len(self.endpoints) - 1
        while True:
            endpoint = self.endpoint
            try:
                connection, response = self._send(endpoint, method, path, body, patience)
                try:
                    if response.status == 200:
                        self._is_known_to_run = True
                        yield response
                        return
                    refusal = self._refusal(response.status, response.read())
                finally:
                    if response.isclosed() and response.status != 429:
                        self._idle.append((os.getpid(), endpoint, connection))
                    else:
                        connection.close()
                time.sleep(retries.pause_or_raise(response.status, response.getheader("Retry-After", ""), refusal))
            except _NotConnected as failure:
                self._fail_over(endpoint)
                if not untried:
                    raise self._network_failure(failure.error) from None
                untried -= 1
            except (OSError, HTTPException) as error:
                self._fail_over(endpoint)
                self.close()
                raise self._network_failure(error) from None
            except Unreachable:  # This gateway may be the only one that has lost the bus or the database.
                self._fail_over(endpoint)
                raise

    def _send(
        self, endpoint: Endpoint, method: str, path: str, body: Body, patience: float
    ) -> tuple[HTTPConnection, HTTPResponse]:
        target, headers = endpoint.prefix + path, self._headers
        if endpoint.proxy and not endpoint.is_tls:
            target = f"http://{endpoint.address.netloc}{target}"
            headers = headers | _proxy_authorization(endpoint.proxy)
        while True:
            reused = self._take_idle(endpoint)
            connection = reused or self._connect(endpoint)
            try:
                connection.sock.settimeout(SILENCE_SECONDS + patience)
                if body is not None and not isinstance(body, bytes):
                    body.seek(0)
                connection.request(method, target, body, headers)
                return connection, connection.getresponse()
            except BaseException as error:
                connection.close()
                # The gateway may have closed an idle connection long ago, which says nothing about it now.
                if not reused or not isinstance(error, OSError | HTTPException) or isinstance(error, TimeoutError):
                    raise

    def _take_idle(self, endpoint: Endpoint) -> HTTPConnection | None:
        with suppress(IndexError):  # Another thread could take the last one between a check and the pop.
            while True:
                owner, peer, connection = self._idle.pop()
                # After a fork, the parent still uses it.
                if owner == os.getpid() and peer is endpoint and connection.sock:
                    return connection
                connection.close()
        return None

    def _connect(self, endpoint: Endpoint) -> HTTPConnection:
        kind = partial(HTTPSConnection, context=self._tls) if endpoint.is_tls else partial(HTTPConnection)
        proxy = endpoint.proxy
        peer = (proxy.hostname or "", proxy.port or 80) if proxy else (endpoint.host, endpoint.port)
        connection = kind(*peer, timeout=FIRST_CONTACT_SECONDS, blocksize=1 << 18)
        if proxy and endpoint.is_tls:
            connection.set_tunnel(endpoint.host, endpoint.port, _proxy_authorization(proxy))
        try:
            connection.connect()  # It sets TCP_NODELAY.
        except (OSError, HTTPException) as error:
            connection.close()
            raise _NotConnected(error) from None
        return connection


class _NotConnected(Exception):
    """Nothing was sent, so even a request that must not be repeated can go to another gateway."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def client_context(authority: Authority) -> SSLContext:
    if isinstance(authority, bytes):
        return create_default_context(cadata=authority)
    try:
        return create_default_context(cafile=authority)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, SSLError) else error.strerror
        raise BadInput(f"cannot trust the authority in {authority} ({cause}); check REFAB_TLS_CA or --ca") from None


def is_in_the_clear(url: str) -> bool:
    """Says whether requests to the URL would cross a network unencrypted."""
    addresses = map(urlsplit, split_urls(url))
    return any(address.scheme == "http" and not _is_loopback(address.hostname or "") for address in addresses)


def _close_all(idle: IdleConnections) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[2].close()


def _is_ascii_without_spaces(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _proxy_for(address: SplitResult) -> SplitResult | None:
    from urllib.request import getproxies, proxy_bypass  # Slow to import, and a local cluster has no need of it.

    proxy = getproxies().get(address.scheme)
    if not proxy or proxy_bypass(address.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_authorization(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    pair = unquote(f"{proxy.username}:{proxy.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(pair.encode()).decode()}"}
