"""Turns the ways in which a user may write a job's id into Refab's own form."""

from refab_common.contracts.jobs import FIRST_SLURM_ID_OF_ARRAYS, JobSpec, job_id, parse_job_id
from refab_common.contracts.requests.scheduler import FindBySlurmId
from refab_gateway.backend import Backend


async def normal_job_id(backend: Backend, text: str) -> str:
    """Returns `42.7` for `42.7`, for `42_7`, and for the integer that is that job's Slurm id."""
    number, index = parse_job_id(text)
    if index is None and number >= FIRST_SLURM_ID_OF_ARRAYS:
        return (await backend.ask(FindBySlurmId(slurm_id=number))).id
    return job_id(number, index)


async def with_normal_job_ids(backend: Backend, spec: JobSpec) -> JobSpec:
    """Returns the spec with the jobs that it waits for in Refab's own form."""
    if not spec.after:
        return spec
    conditions = (condition.rpartition(":") for condition in spec.after)
    after = [f"{wanted}:{await normal_job_id(backend, job)}" for wanted, _, job in conditions]
    return spec.model_copy(update={"after": tuple(dict.fromkeys(after))})
