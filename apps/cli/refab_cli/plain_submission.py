"""Submits a plain command without importing pydantic or the contracts, which would take most of the command's time.

A command is *plain* if nothing has to be read or looked up before it is sent. The gateway validates it with the same
`JobSpec` as the client would. If anything fails, the command is validated here after all, so that a bad option gets
the same error whether or not a cluster is running.
"""

import json
import time
from collections.abc import Callable
from typing import Any

from refab.connection import CALL_RETRY_TIMEOUT, Connection, new_key
from refab.environment import choose_namespace, make_environment, working_folder
from refab_cli.job_flags import SANDBOX_OPTIONS, GivenOptions, parse_variables
from refab_cli.output import print_warnings
from refab_common.errors import RefabError, Unreachable
from refab_common.job_options.flags import job_flags
from refab_common.job_options.value_types import is_auto


def is_plain(options: GivenOptions) -> bool:
    """A sandbox may have inputs to store, an image may be a file to upload, and auto memory depends on past runs."""
    return SANDBOX_OPTIONS.isdisjoint(options) and "image" not in options and not is_auto(options.get("memory"))


def spec_fields(options: GivenOptions, command: list[str], hold: bool) -> dict[str, object]:
    """Returns the fields of the job's spec, which are converted but not validated."""
    fields: dict[str, object] = {"command": command, "folder": working_folder(), "hold": hold}
    for keyword, value in options.items():
        flag = job_flags()[keyword]
        if flag.field:
            convert = flag.value_type.convert
            fields[flag.field] = convert(value) if convert else value
    return fields


def submit_plain(options: GivenOptions, command: list[str], hold: bool) -> dict[str, Any]:
    """Returns the gateway's reply, which has the fields of `Submitted`."""

    def validate() -> None:
        from refab_cli.submission import describe_job

        describe_job(options, command, hold=hold)

    try:
        variables = parse_variables(options.get("env"), "--env")
        body = {
            "spec": spec_fields(options, command, hold),
            "namespace": choose_namespace(options.get("namespace")),
            "environment": make_environment(variables, (options.get("export") or "all").lower()),
            "key": new_key(),
        }
        with _PlainConnection() as connection:
            submitted: dict[str, Any] = json.loads(connection.submit(json.dumps(body).encode(), validate))
    except RefabError:
        validate()
        raise
    print_warnings(submitted["warnings"])
    return submitted


class _PlainConnection(Connection):
    def submit(self, body: bytes, validate: Callable[[], None]) -> bytes:
        """Calls `validate` before it waits for a cluster that does not answer, so a bad option is reported at once."""
        since = time.monotonic()
        try:
            return self._transport.call("POST", "/jobs", body, retry_timeout=0)
        except Unreachable:
            if not self._transport.is_worth_waiting(since, CALL_RETRY_TIMEOUT):
                raise
        validate()
        return self._transport.call("POST", "/jobs", body, retry_timeout=CALL_RETRY_TIMEOUT)
