"""Refuses the options of `sbatch` that would change a job's result, and that Refab cannot honour.

Any other option that the reader does not use changes only where, when or how fast the job runs, and draws a warning.
"""

import re

from refab_jobfiles.sbatch.options import SbatchOptions
from refab_jobfiles.sbatch.values import names_storage

_CONTAINER_ADVICE = "use `refab submit FILE --container IMAGE`, or call the container's runtime in the script"
_ADVICE = {
    "batch": "give all the job's nodes the trait with --constraint",
    "bb": "Refab has no burst buffers; copy the files in the script",
    "bbf": "Refab has no burst buffers; copy the files in the script",
    "container": _CONTAINER_ADVICE,
    "container-id": _CONTAINER_ADVICE,
    "export-file": "name the variables with --export",
    "gid": "a job runs with the groups of its owner",
    "gpus-per-socket": "Refab does not know a node's sockets; use --gpus-per-node",
    "licenses": "Refab does not count licenses; limit the jobs with --array=1-N%COUNT or --dependency=singleton",
    "reboot": "Refab cannot reboot a node",
    "tres-bind": "use --gpus-per-task or --gpu-bind",
    "uid": "a job runs as its owner",
    "test-only": "use `refab submit FILE --dry-run`",
    "wrap": "write the command in the script",
}
_MULTIPLY_TASKS = ("sockets-per-node", "cores-per-socket", "threads-per-core", "extra-node-info", "ntasks-per-socket")
"""Slurm derives the number of tasks from these if the script gives none."""


def check_options(options: SbatchOptions) -> None:
    """Call this last, because it skips the options that the reader or the `sbatch` command has used."""
    has_task_count = not options.given.keys().isdisjoint(("ntasks", "ntasks-per-node", "ntasks-per-gpu"))
    for option in options.unused():
        value, place = options.given[option]
        if option == "licenses" and all(map(names_storage, value.split(","))):
            continue  # Some sites use licenses to keep jobs waiting while a file system is down.
        if option in _ADVICE and (value or option in ("reboot", "test-only")):
            raise place.error(f"--{option} is not supported; {_ADVICE[option]}")
        if option in _MULTIPLY_TASKS and not has_task_count and re.search("[2-9]|1[0-9]", value):
            raise place.error(f"--{option}: Refab does not know a node's sockets and cores; add --ntasks")
