"""The connection to the cluster, whose replies are plain JSON, because importing the client's models is slow."""

import json
import os
import pwd
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from refab.connection import CALL_RETRY_TIMEOUT, Connection, new_key, with_query
from refab.job_token import job_token
from refab_common.escaped_bytes import restore_bytes

Json = dict[str, Any]


class Gateway(Connection):
    """A connection that finds the cluster and repeats requests as `Client` does, and offers the HTTP API's routes."""

    def get(self, path: str, **query: object) -> Json:
        return self._send("GET", with_query(path, **query), None)

    def read(self, path: str, **query: object) -> bytes:
        """Returns the reply of a route that gives bare bytes, such as a job's output."""
        return self._transport.call("GET", with_query(path, **query), retry_timeout=CALL_RETRY_TIMEOUT)

    def post(self, path: str, body: Json, patience: float = 0) -> Json:
        """`patience` is for how many seconds the gateway may wait before it answers."""
        return self._send("POST", path, json.dumps(body).encode(), patience)

    def post_once(self, path: str, body: Json) -> Json:
        """Does not wait for a service that is away. It is for a request whose reply a command can do without."""
        return self._send("POST", path, json.dumps(body).encode(), retry_timeout=0)

    def change(self, path: str, body: Json) -> Json:
        """Sends a POST with an idempotency key, so that it takes effect once even if it has to be repeated."""
        return self.post(path, body | {"key": new_key()})

    def _send(
        self, method: str, path: str, body: bytes | None, patience: float = 0, retry_timeout: float = CALL_RETRY_TIMEOUT
    ) -> Json:
        answer = self._transport.call(method, path, body, retry_timeout=retry_timeout, patience=patience)
        reply: Json = json.loads(restore_bytes(answer.decode()))  # Slurm prints names as the bytes that they are.
        return reply

    def pages(self, path: str, field: str, **query: object) -> Iterator[Json]:
        """Yields the items in `field` of every page of a list."""
        after = None
        while True:
            page = self.get(path, **query, after=after)
            yield from page[field]
            if not (after := page["next"]):
                return

    @cached_property
    def user(self) -> Json:
        """The Refab user whose token this connection has."""
        user: Json = self.get("/whoami")["user"]
        return user

    def user_named(self, name: str) -> str:
        """Returns the Refab user that a name or a Unix user id stands for.

        Tools ask for the jobs of `$USER`, so the Unix user who runs the command stands for the token's user.
        """
        with suppress(KeyError, OverflowError):
            name = pwd.getpwuid(int(name)).pw_name if name.isdecimal() else name
        return str(self.user["name"]) if name in (own_unix_name(), os.environ.get("USER")) else name


class JobGateway(Gateway):
    """The connection to the cluster of the job that this process is in, even if the user is logged in to another."""

    def __init__(self) -> None:
        self._use_job_gateway(job_token(), None)


def own_unix_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def unix_id_of(name: str) -> int | None:
    """Returns the id of the Unix user with this name on this machine, if there is one."""
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        return None
