"""Finds what a job takes from the process that submits it: its folder, its variables and its namespace.

`refab submit` uses this module without the contracts, so it must not import them.
"""

import os
import re
from collections.abc import Mapping

from refab_common.errors import BadInput
from refab_common.job_environment.defaults import SUBMITTER_TMPDIR, without_job_defaults
from refab_common.job_environment.process_settings import own_process_settings
from refab_common.names import TORCH_VARIABLES, checked_name
from refab_common.system.secret_variables import without_secrets

# A job that submits another one must not pass on the variables that describe itself.
_VARIABLES_NOT_INHERITED = re.compile(
    r"REFAB_(JOB_(ID|GATEWAY|CA)|ARRAY_INDEX|GANG_\w+|ATTEMPT|NODE|NODE_VARIABLES|"
    r"DEVICES|LOCAL_CLUSTER|PILOT|TASKS|STEP_\w+|SCRIPT_FOLDER|SUBMITTER_TMPDIR)"
)
# The same goes for a job of Slurm's, real or not. Variables that configure Slurm's commands, such as SLURM_CONF, stay.
_SLURM_VARIABLES_OF_A_JOB = re.compile(
    r"SLURM_(?:(?:JOB|ARRAY|STEP|SUBMIT|MEM_PER|CPUS|GPU|NTASKS|NODE|TOPOLOGY|SRUN_COMM|HET|PTY|TRES_PER)\w*"
    r"|NNODES|NPROCS|PROCID|LOCALID|GTIDS|TASKS_PER_NODE|TASK_PID|RESTART_COUNT|CLUSTER_NAME|PRIO_PROCESS|PROFILE"
    r"|THREADS_PER_CORE|DISTRIBUTION|OPEN_MODE|OVERCOMMIT|EXPORT_ENV|LAUNCH_NODE_IPADDR|CPU_BIND\w*)"
    r"|SLURMD_NODENAME|PMI_(?:FD|RANK|SIZE|JOBID)|PMIX_(?:NAMESPACE|RANK|SERVER_URI\w*)"
)


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise BadInput("the working folder is gone, and a job would run in it; cd to one that exists") from None


def choose_namespace(given: str | None) -> str | None:
    """Returns the given namespace, or else REFAB_NAMESPACE.

    None leaves the choice to the gateway, which takes the user's first.
    """
    name = (os.environ.get("REFAB_NAMESPACE") or None) if given is None else given
    source = "REFAB_NAMESPACE" if given is None else "namespace"
    if not isinstance(name, str | None):
        raise BadInput(f"{source}: must be text, not {name!r}")
    try:
        return None if name is None else checked_name(name)
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None


def make_environment(env: Mapping[str, str] | None, export: str) -> dict[str, str]:
    """Returns the job's environment, which is `env` on top of this process's own if `export` is "all".

    Refab's secrets are never inherited. The umask and the soft limits always are, unless `env` sets their variables.
    """
    if export not in ("all", "none"):
        raise BadInput(f"export is all or none, not {export!r}")
    inherited = without_job_defaults(without_secrets()) if export == "all" else {}
    if "REFAB_GANG_RANK" in inherited:
        inherited = {name: value for name, value in inherited.items() if name not in TORCH_VARIABLES}
    kept = {name: value for name, value in inherited.items() if name and not _VARIABLES_NOT_INHERITED.fullmatch(name)}
    kept |= own_process_settings()
    if "TMPDIR" in kept and "TMPDIR" not in (env or {}):
        kept[SUBMITTER_TMPDIR] = kept["TMPDIR"]
    # A caller may pass all of `os.environ` as `env`, and this job's token must not be stored with another job.
    given = {name: value for name, value in without_job_defaults(env or {}).items() if name != "REFAB_JOB_TOKEN"}
    if "SLURM_JOB_ID" in given and given["SLURM_JOB_ID"] == os.environ.get("SLURM_JOB_ID"):
        given = _without_slurm_job(given)
    return _without_slurm_job(kept) | given


def _without_slurm_job(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _SLURM_VARIABLES_OF_A_JOB.fullmatch(name)}
