"""Gives batch scripts this worker's copy of Slurm's commands, since nodes may have Refab in other places."""

import logging
import os
from pathlib import Path

from refab_common.contracts.jobs import Program
from refab_common.system.slurm_programs import write_slurm_programs

PUBLIC_FOLDER = Path("/var/tmp")

log = logging.getLogger(__name__)


def slurm_path_variable(program: Program, data_folder: Path) -> dict[str, str]:
    """Returns the variable whose folder a batch script puts first on its PATH, or nothing for any other job.

    The folder is checked for each script, because systems remove old files from /var/tmp.
    """
    if "SLURM_JOB_ID" not in program.variables:
        return {}
    # A worker that is root runs jobs as other users, who cannot enter its data folder.
    for parent in (PUBLIC_FOLDER, data_folder) if os.geteuid() == 0 else (data_folder,):
        try:
            return {"REFAB_SLURM_PATH": str(write_slurm_programs(parent.absolute()))}
        except OSError as error:
            log.warning("cannot write Slurm's commands for batch scripts in %s: %s", parent, error)
    return {}


def with_step_daemon(command: tuple[str, ...], variables: dict[str, str]) -> tuple[str, ...]:
    """On several nodes, a batch script is started by the step daemon, which runs it only on the first of them."""
    if "REFAB_TASKS" not in variables or variables.get("SLURM_JOB_NUM_NODES", "1") == "1":
        return command
    return f"{variables.get('REFAB_SLURM_PATH', '')}/slurmstepd", *command
