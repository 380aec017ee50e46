"""The routes that relay a running job's terminal to and from its worker."""

from refab_common.contracts.base import Done
from refab_common.contracts.requests.worker import ReadTerminal, TerminalChunk, WriteTerminal
from refab_common.errors import Forbidden, Refused
from refab_gateway.auth.callers import Caller
from refab_gateway.backend import Backend
from refab_gateway.http.inputs import RouteInput, fields_of
from refab_gateway.http.routing import RouteGroup
from refab_gateway.queries.jobs import get_job
from refab_gateway.routes.parameters import CurrentBackend, CurrentCaller, FromQuery, JobId

group = RouteGroup("Jobs")


@fields_of(ReadTerminal, without=("job",))
class ReadTerminalInput(RouteInput):
    """Where to go on reading, and for how many seconds to wait for output."""


@group.get("/jobs/{id}/terminal", role="user", refuses_job_tokens=True)
async def read(
    id: JobId, query: FromQuery[ReadTerminalInput], backend: CurrentBackend, caller: CurrentCaller
) -> TerminalChunk:
    """Read a job's terminal.

    Only the job's owner may. The reply waits for output for `patience` seconds, which may be up to 2.
    """
    request = ReadTerminal(**dict(query), job=id)
    if worker := await _worker_of(backend, caller, id):
        return await backend.ask(request, service=worker)
    return TerminalChunk(data=b"", offset=request.offset, ended=True)


@fields_of(WriteTerminal, without=("job",))
class WriteTerminalInput(RouteInput):
    """Keys in URL-safe base64, a new size as rows and columns, or both."""

    model_config = WriteTerminal.model_config


@group.post("/jobs/{id}/terminal", role="user", refuses_job_tokens=True)
async def write(id: JobId, body: WriteTerminalInput, backend: CurrentBackend, caller: CurrentCaller) -> Done:
    """Type on a job's terminal.

    Only the job's owner may. `offset` counts the bytes typed before, so a repeated request types nothing twice.
    """
    if worker := await _worker_of(backend, caller, id):
        return await backend.ask(WriteTerminal(**dict(body), job=id), service=worker)
    raise Refused(f"job {id} no longer runs")


async def _worker_of(backend: Backend, caller: Caller, id: str) -> str | None:
    """The name on the bus of the worker that runs the job, or None once the job no longer runs."""
    job = await get_job(backend, id)
    if job.owner != caller.name:
        raise Forbidden(f"job {id} belongs to {job.owner}, and only its owner may use its terminal")
    if not job.spec.terminal:
        raise Refused(f"job {id} has no terminal; `refab run --pty -- bash` starts a job that has one")
    if job.state == "pending":
        raise Refused(f"job {id} has not started; `refab why {id}` says why")
    return f"worker:{job.attempts[-1].node}" if job.state == "running" else None
