"""All that the `refab` command can ask of a cluster, for Python programs."""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Literal, Self
from urllib.parse import urlencode

from refab.home import is_supervised, local_address
from refab.replies import Devices, LogPiece, Nodes, SetAside, Status
from refab.submission import Functions, Word, make_environment, make_spec
from refab.transport import Transport
from refab_common.contracts.base import Done, Reply
from refab_common.contracts.cluster import ImageConfig
from refab_common.contracts.jobs import Job, JobSpec, job_id, parse_job_id
from refab_common.contracts.requests import (
    Changed,
    DeviceView,
    Explanation,
    Images,
    JobPage,
    NodeView,
    Progress,
    Submitted,
)
from refab_common.contracts.resources import Image
from refab_common.errors import BadInput, RefabError, Refused, Unreachable
from refab_common.units import parse_duration, plural

CALL_PATIENCE = 20.0
WATCH_PATIENCE = 60.0
LONGEST_POLL = 2.0

Moment = datetime | float | str
"""A time, seconds since 1970, or text: RFC 3339, or a duration before now."""


class OutputLost(RefabError):
    """A job wrote more than the cluster has."""

    code = "output-lost"


class Client:
    """Safe to share between threads."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        if url := url or os.environ.get("REFAB_URL"):
            token = token or os.environ.get("REFAB_TOKEN", "")
            advice = "check the URL (REFAB_URL), and that its gateway is running"
            is_running = False
        else:
            url, local_token = local_address()
            token = token or local_token
            advice = "start it with `refab up --detach`; if it is up, its logs are in REFAB_HOME"
            is_running = is_supervised()
        self.url = url
        self._transport = Transport(url, token.strip(), advice, is_running)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(
        self,
        command: str | Iterable[Word],
        *,
        cpus: float | None = None,
        memory: str | float | None = None,
        gpus: float | None = None,
        function: Functions | None = None,
        array: str | range | None = None,
        time: str | float | None = None,
        retries: int = 0,
        priority: int = 0,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        export: str = "all",
        folder: Word | None = None,
        hold: bool = False,
        rerun: bool = True,
        key: str | None = None,
    ) -> Submitted:
        """A command given as one string runs in /bin/sh. A number is MiB for `memory`, and seconds for `time`."""
        spec = make_spec(
            command=command,
            cpus=cpus,
            memory=memory,
            gpus=gpus,
            function=function,
            array=array,
            time=time,
            retries=retries,
            priority=priority,
            name=name,
            folder=folder,
            hold=hold,
            rerun=rerun,
        )
        return self.submit_spec(spec, env=env, export=export, key=key)

    def submit_spec(
        self, spec: JobSpec, *, env: Mapping[str, str] | None = None, export: str = "all", key: str | None = None
    ) -> Submitted:
        """Submitting again with the same `key` within an hour gives the same job."""
        body = {
            "spec": spec.model_dump(mode="json", exclude_defaults=True),
            "environment": make_environment(env, export),
            "key": key or os.urandom(16).hex(),
        }
        return self._call(Submitted, "/jobs", body)

    def wait(self, *ids: str, timeout: str | float | None = None) -> Progress:
        """Returns when every job has ended or is held, or at the timeout with `settled` false."""
        seconds = parse_duration(timeout) if isinstance(timeout, str) else math.inf if timeout is None else timeout
        deadline, jobs = time.monotonic() + seconds, [_checked(id) for id in ids]
        while True:
            left = max(0, deadline - time.monotonic())
            body = {"jobs": jobs, "patience": min(left, LONGEST_POLL)}
            progress = self._call(Progress, "/jobs/wait", body, patience=min(left, WATCH_PATIENCE))
            if progress.settled or time.monotonic() >= deadline:
                return progress

    def job(self, id: str) -> Job:
        """For an array's id, one entry whose `counts` gives its jobs by state."""
        return self._call(Job, f"/jobs/{_checked(id)}")

    def jobs(
        self,
        id: str | None = None,
        *,
        state: str | None = None,
        user: str | None = None,
        name: str | None = None,
        since: Moment | None = None,
        fold: bool = False,
    ) -> list[Job]:
        """In the order of their ids. With `fold`, an array is one entry."""
        filters = {"job": id and _checked(id), "state": state, "user": user, "name": name, "since": _epoch(since)}
        jobs: list[Job] = []
        after = None
        while True:
            page = self._call(JobPage, _with_query("/jobs", **filters, fold=fold, after=after))
            jobs += page.jobs
            if (after := page.next) is None:
                return jobs

    def why(self, id: str) -> Explanation:
        return self._call(Explanation, f"/jobs/{_checked(id)}/why")

    def logs(self, id: str, stderr: bool = False) -> bytes:
        return b"".join(self.stream_logs(id, stderr))

    def stream_logs(self, id: str, stderr: bool = False, follow: bool = False) -> Iterator[bytes]:
        """With `follow`, until the job has ended or is held. Ends in OutputLost if some bytes are gone."""
        losses = []
        for piece in self.log_pieces(id, stderr, follow):
            if piece.data:
                yield piece.data
            if piece.missing:
                losses.append(f"the last {plural(piece.missing, 'byte')} of job {piece.job}, attempt {piece.attempt}")
        if losses:
            listed = "; ".join(losses[:3]) + (f"; and output of {len(losses) - 3} more attempts" if losses[3:] else "")
            raise OutputLost(f"output is missing: {listed}. It may yet arrive if the job's node comes back")

    def log_pieces(self, id: str, stderr: bool = False, follow: bool = False) -> Iterator[LogPiece]:
        """The output with the job, attempt and file that each piece belongs to."""
        route, stream, cursor = f"/jobs/{_checked(id)}/logs", "stderr" if stderr else "stdout", None

        def path() -> str:
            return _with_query(route, stream=stream, follow=follow, pieces=True, cursor=cursor)

        for line in self._resumed(path, WATCH_PATIENCE if follow else CALL_PATIENCE):
            piece = LogPiece.model_validate_json(line)
            cursor = piece.cursor
            yield piece

    def cancel(self, id: str) -> Changed:
        return self._call(Changed, f"/jobs/{_checked(id)}/cancel", {})

    def hold(self, id: str) -> Changed:
        return self._call(Changed, f"/jobs/{_checked(id)}/hold", {})

    def release(self, id: str) -> Changed:
        return self._call(Changed, f"/jobs/{_checked(id)}/release", {})

    def status(self) -> Status:
        """Raises Unreachable at once unless the gateway, the scheduler and the inventory all answer."""
        return self._call(Status, "/status", patience=0)

    def nodes(self) -> list[NodeView]:
        return list(self._call(Nodes, "/nodes").nodes)

    def devices(self) -> list[DeviceView]:
        return list(self._call(Devices, "/devices").devices)

    def images(self) -> list[Image]:
        return list(self._call(Images, "/images").images)

    def add_image(self, config: ImageConfig) -> Image:
        """Uploads the image's file unless the cluster has it. An image of the same name is replaced."""
        from refab_devices.images import describe_image

        body = describe_image(config).model_dump(mode="json")
        try:
            return self._call(Image, "/images", body)
        except Refused:
            if config.file is None:
                raise
        with config.file.open("rb") as file:
            self._transport.call("POST", "/files", file, patience=CALL_PATIENCE)
        return self._call(Image, "/images", body)

    def events(
        self, *, job: str | None = None, types: Iterable[str] = (), since: Moment | None = None, follow: bool = False
    ) -> Iterator[dict[str, Any]]:
        """CloudEvents in stream order: those stored so far, and with `follow` all later ones."""
        filters = {"job": job and _checked(job), "type": [types] if isinstance(types, str) else list(types)}
        start: str | float | None = _epoch(since)
        seen: dict[tuple[str, bool], int] = {}

        def path() -> str:
            return _with_query("/events", **filters, since=start, follow=follow)

        for line in self._resumed(path, WATCH_PATIENCE if follow else CALL_PATIENCE, only_before_the_first=not follow):
            event = json.loads(line)
            # A stream that is resumed by time overlaps. Samples are numbered apart from their source's other events.
            series, number = (event["source"], event["type"] == "job-usage-sampled"), event["id"].rpartition("/")[2]
            if int(number) > seen.get(series, 0):
                seen[series], start = int(number), event["time"]
                yield event

    def set_aside(self, service: str | None = None) -> SetAside:
        """The events that a service (`scheduler`, `worker:NODE`), or any service, could not apply."""
        return self._call(SetAside, _with_query("/set-aside", service=service))

    def resolve_set_aside(self, service: str, event: str, action: Literal["retry", "discard"]) -> None:
        self._call(Done, _with_query("/set-aside", service=service), {"input": event, "action": action})

    def _call(self, reply: type[Reply], path: str, body: object = None, patience: float = CALL_PATIENCE) -> Reply:
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        return reply.model_validate_json(self._transport.call(method, path, data, patience=patience), extra="ignore")

    def _resumed(
        self, path: Callable[[], str], patience: float, only_before_the_first: bool = False
    ) -> Iterator[bytes]:
        """The lines of a stream, which is asked for again at the newest path whenever it breaks."""
        heard = time.monotonic()
        while True:
            try:
                for line in self._transport.lines(path()):
                    if line:
                        patience = 0 if only_before_the_first else patience
                        yield line
                    heard = time.monotonic()
                return
            except Unreachable:
                if not self._transport.is_worth_waiting(heard, patience):
                    raise
            time.sleep(0.2)


def _checked(id: str) -> str:
    return job_id(*parse_job_id(str(id)))


def _with_query(path: str, **values: object) -> str:
    given = {name: value for name, value in values.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}"


def _epoch(moment: Moment | None) -> float | None:
    if not isinstance(moment, str):
        return moment.timestamp() if isinstance(moment, datetime) else moment
    try:
        return max(0, time.time() - parse_duration(moment))
    except BadInput:
        try:
            return datetime.fromisoformat(moment).timestamp()
        except (ValueError, OverflowError):
            raise BadInput(f"{moment!r} is not a time; write it like 90m, 2030-01-31 or 2030-01-31T08:00Z") from None
