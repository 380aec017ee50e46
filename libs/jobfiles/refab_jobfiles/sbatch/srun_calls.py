"""Decides what `srun` does in a shell script if the job cannot run the program of that name.

That is so on a worker of the first release, in a container, and if the job's Unix user cannot read Refab's Python.
"""

import re

_UNLESS_THE_PROGRAM_RUNS = '"${REFAB_SLURM_PATH-}/srun" --version >/dev/null 2>&1 || '
RUNNING_FUNCTION = _UNLESS_THE_PROGRAM_RUNS + 'srun() ( export SLURM_NTASKS=1 SLURM_NPROCS=1; exec "$@" ); '
"""With one task, a plain `srun COMMAND` only runs the command, and a shell function can do that."""
FAILING_FUNCTION = _UNLESS_THE_PROGRAM_RUNS + (
    'srun() { echo "srun: error: this job cannot run srun, because it is in a container '
    'or its Unix user cannot read the installation of Refab" >&2; kill -KILL $$; }; '
)
"""It ends the script, which might otherwise go on and succeed without its tasks."""

_NAMES_SRUN = re.compile(r"^[^#\n]*\bsrun\b.*", re.MULTILINE)
_PLAIN_CALL = re.compile(r"\s*(time +)?srun +[\w./~](?!.*\bsrun\b).*")
_MAY_CHANGE_A_CALL = re.compile(r"<<|\b(SLURM|SRUN)_\w+=|(?<![&>|])&(?![&>])")
"""A here-document may be a script for another shell, variables set options, and steps in the background take turns."""


def names_srun(script: str) -> bool:
    return bool(_NAMES_SRUN.search(script))


def has_only_plain_calls(script: str) -> bool:
    """Whether every `srun` in a shell script begins a line and has no option."""
    calls = _NAMES_SRUN.findall(script)
    return all(map(_PLAIN_CALL.fullmatch, calls)) and not _MAY_CHANGE_A_CALL.search(script)
