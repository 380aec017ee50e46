"""Turns calls into a job or an array, and submits it."""

import hashlib
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from refab.client import Client
from refab.connection import CALL_RETRY_TIMEOUT, new_key
from refab.futures.modules import SetupFile
from refab.futures.pickling import LARGE_VALUE_BYTES, CallPickler, Row
from refab.operations.submitting import in_namespace
from refab.submission import make_spec
from refab_common.contracts.files import Entry, Listing
from refab_common.contracts.jobs.python_call import CallFile, PythonCall
from refab_common.contracts.requests.accelerator import Files
from refab_common.errors import BadInput, RefabError
from refab_common.indexes import MAX_INDEX
from refab_common.job_options.value_types import is_auto
from refab_common.submission.job_option_table import options_in

SUBMISSION_OPTIONS = ("image", "namespace", "env", "export")
"""The keywords of `Client.submit` that are not part of a job's spec."""
REFUSED_OPTIONS = {
    "array": "map submits an array by itself",
    "gang": "a call runs on one node",
    "hold": "a call that is held ends its future with an error",
    "terminal": "a call has no terminal",
    "max_workers": "the scheduler decides how many calls run at once",
}

log = logging.getLogger(__name__)


class CallSubmitter:
    """The part of an executor that submits calls. It owns their shared options. One thread at a time may use it."""

    def __init__(
        self, client: Client, python: str | None, preload: bool | Sequence[str], options: dict[str, Any]
    ) -> None:
        given = {keyword: value for keyword, value in options.items() if value is not None}
        known = {option.keyword for option in options_in("python")}.union(SUBMISSION_OPTIONS)
        for keyword in given:
            if keyword in REFUSED_OPTIONS:
                raise TypeError(f"Executor() does not take {keyword!r}, because {REFUSED_OPTIONS[keyword]}")
            if keyword not in known:
                raise TypeError(f"Executor() got an unexpected keyword argument {keyword!r}")
        self._client = client
        self._preload = preload
        self._id = os.urandom(16).hex()
        self._setup = SetupFile()
        self._warned: set[str] = set()
        self.arrays: set[str] = set()
        """The ids of the arrays that it has submitted."""
        self._submission_options = {keyword: given.pop(keyword) for keyword in SUBMISSION_OPTIONS if keyword in given}
        self._has_auto_memory = is_auto(given.get("memory"))
        if self._has_auto_memory:
            del given["memory"]
        if given.get("container"):  # A container mounts the job's folder, which the node may lack.
            given["sandbox"] = True
        program, *self._other_pythons = _pythons(python, bool(given.get("conda") or given.get("container")))
        self._spec = make_spec(None, [program], **given, send_program=False)

    def submit(
        self, function: Callable[..., Any], jobs: Sequence[Sequence[Row]], is_array: bool, is_chunked: bool
    ) -> str:
        """Returns the id of the job or the array."""
        if len(jobs) > MAX_INDEX:
            raise BadInput(f"an array has at most {MAX_INDEX} jobs; give map a larger chunksize")
        pickler = CallPickler(self._store, self._preload)
        entries = list(pickler.entries(function, jobs, is_chunked))
        setup = self._setup.content([*pickler.modules, *(() if isinstance(self._preload, bool) else self._preload)])
        entries.append(Entry(path=str(CallFile(0, len(jobs) - 1, "setup")), digest=self._store(setup), size=len(setup)))
        listing = self._store(Listing(entries=tuple(entries)).model_dump_json().encode())
        changes = {
            "call": PythonCall(executor=self._id, files=listing, other_pythons=tuple(self._other_pythons)),
            "name": self._spec.name or name_of(function),
            "array": f"0-{len(jobs) - 1}" if is_array else None,
        }
        spec = self._spec.model_copy(update=changes)
        if self._has_auto_memory:
            spec = self._client.with_suggested_memory(spec)
        send = partial(self._client.submit_spec, spec, key=new_key(), **self._submission_options)
        try:
            submitted = send()
        except KeyboardInterrupt:
            with suppress(RefabError):  # The cluster may have the job already, and the same key tells its id.
                self._client.cancel(send().id)
            raise
        for warning in submitted.warnings:
            if warning not in self._warned:  # An executor submits many jobs that are alike.
                self._warned.add(warning)
                log.warning("job %s: %s", submitted.id, warning)
        if is_array:
            self.arrays.add(submitted.id)
        return submitted.id

    def _store(self, content: bytes | memoryview) -> str:
        """Small content is sent without asking whether the store has it, since asking would cost as much."""
        digest = hashlib.sha256(content).hexdigest()
        if len(content) < LARGE_VALUE_BYTES or self._is_missing(digest):
            self._client._transport.call(
                "POST", self._route("/job-files"), bytes(content), retry_timeout=CALL_RETRY_TIMEOUT
            )
        return digest

    def _route(self, path: str) -> str:
        return in_namespace(path, self._submission_options.get("namespace"))

    def _is_missing(self, digest: str) -> bool:
        return bool(self._client._call(Files, self._route("/job-files/missing"), {"digests": [digest]}).digests)


def name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")[:256]


def _pythons(chosen: str | None, has_own_software: bool) -> list[str]:
    """The programs that may run a call, of which a node takes the first that it has."""
    if chosen:
        return [os.path.abspath(os.path.expanduser(chosen)) if "/" in chosen else chosen]
    if has_own_software:
        return ["python3"]
    return [sys.executable, f"python{sys.version_info.major}.{sys.version_info.minor}", "python3"]
