"""The routes with which an executor gets the results of its calls. To the gateway, a result is only bytes."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

from fastapi import Request, Response

from refab_common.contracts.jobs import parse_job_id
from refab_common.contracts.jobs.python_call import ResultLocation
from refab_common.contracts.requests.python_calls import AwaitCalls, CallChanges, SettledCall
from refab_common.errors import NotFound, Refused
from refab_common.units import KIB, MIB
from refab_gateway.auth.callers import Caller
from refab_gateway.filestore.store import CHUNK_BYTES, FileStore
from refab_gateway.http.disconnects import ending_on_disconnect
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.io import BYTES, StreamedResponse, Write
from refab_gateway.http.routing import RouteGroup
from refab_gateway.queries.jobs import get_job
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, JobId

LARGEST_INCLUDED_RESULT = 256 * KIB
MOST_INCLUDED_BYTES = 16 * MIB

group = RouteGroup("Jobs")


@fields_of(AwaitCalls, without=("owner", "namespace"))
class AwaitCallsInput(RouteInput):
    """Which calls to wait for."""


@group.post("/calls/wait", role="viewer")
async def wait_for_calls(
    body: AwaitCallsInput, backend: CurrentBackend, caller: CurrentCaller, request: Request
) -> CallChanges:
    """Wait until some of your Python calls start, end or are held.

    `calls` maps the id of each job or array to the indexes that you wait for, such as `0-7,12`. A single job has the
    index 0. The reply comes after at most `patience` seconds, and has the small results in URL-safe base64. Only the
    jobs' owner may ask, even among operators.
    """
    async with ending_on_disconnect(request):
        changes = await backend.ask(AwaitCalls(**dict(body), **_ownership(caller)))
    return CallChanges(settled=await _with_small_results(backend.files, changes.settled), started=changes.started)


@group.get("/jobs/{id}/result", role="viewer", media_types=(BYTES,))
async def download_result(id: JobId, backend: CurrentBackend, caller: CurrentCaller) -> Response:
    """Download the result of a Python call.

    Only the job's owner may, even among operators.
    """
    if (job := await get_job(backend, id)).counts:
        raise Refused(f"job {job.id} stands for several jobs; name one of them")
    number, index = parse_job_id(job.current_job or job.id)
    changes = await backend.ask(AwaitCalls(calls={number: str(index or 0)}, **_ownership(caller)))
    if not (changes.settled and changes.settled[0].location):
        raise NotFound(f"job {job.id} has stored no result; it is {job.state}")
    location = ResultLocation.parse(changes.settled[0].location)
    try:
        await backend.files.size(location.digest)
    except NotFound:
        raise NotFound(f"the result of job {job.id} has expired, and is no longer in the file store") from None

    async def send(write: Write) -> None:
        end = location.offset + location.size
        for start in range(location.offset, end, CHUNK_BYTES):
            await write(await backend.files.read_range(location.digest, start, min(end, start + CHUNK_BYTES)))

    return StreamedResponse(send, BYTES)


def _ownership(caller: Caller) -> dict[str, Any]:
    return {"owner": caller.name, "namespace": caller.user.namespaces[0] if caller.job else None}


async def _with_small_results(files: FileStore, calls: tuple[SettledCall, ...]) -> tuple[SettledCall, ...]:
    """Reads each stored file once, although it usually holds the results of many calls."""
    by_digest: defaultdict[str, dict[int, ResultLocation]] = defaultdict(dict)
    for position, call in enumerate(calls):
        if call.location and (location := ResultLocation.parse(call.location)).size <= LARGEST_INCLUDED_RESULT:
            by_digest[location.digest][position] = location
    filled = list(calls)
    room = MOST_INCLUDED_BYTES
    for digest, locations in by_digest.items():
        start = min(one.offset for one in locations.values())
        end = max(one.offset + one.size for one in locations.values())
        if end - start > room:
            continue
        room -= end - start
        with suppress(NotFound):  # The client learns that the result has expired when it tries to download it.
            data = await files.read_range(digest, start, end)
            for position, one in locations.items():
                result = data[one.offset - start : one.offset - start + one.size]
                filled[position] = calls[position].model_copy(update={"result": result})
    return tuple(filled)
