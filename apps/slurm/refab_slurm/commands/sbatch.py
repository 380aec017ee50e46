"""`sbatch`, which submits a batch script. The reader in `refab_jobfiles.sbatch` gives the options their meaning."""

import os
import re
import sys
import time
from pathlib import Path

from refab.environment import choose_namespace, make_environment, working_folder
from refab_common.errors import BadInput, RefabError, Unreachable
from refab_common.limits import LONGEST_WAIT_SECONDS
from refab_common.names import literal
from refab_jobfiles.context import Problems, ReadContext, SourceLine
from refab_jobfiles.sbatch.options import SbatchOptions, option_table, read_options
from refab_jobfiles.sbatch.script import LONGEST_SCRIPT, BatchJob, describe_batch_job
from refab_slurm.gateway import Gateway, Json
from refab_slurm.options import CommandLine, OptionParser
from refab_slurm.site import Site

HELP = """
Usage: sbatch [OPTIONS] [SCRIPT [ARGUMENTS...]]
Submits a script, which is read from standard input if none is named. Options override its #SBATCH lines.
      --wrap=COMMAND      submit this shell command in place of a script
      --parsable          print only the job's id
  -W, --wait              wait for the job, and exit with its status
      --test-only         check the job and submit nothing
  -J, --job-name=NAME     -t, --time=MINUTES       -a, --array=1-100%5      -d, --dependency=afterok:ID
  -N, --nodes=N           -n, --ntasks=N           -c, --cpus-per-task=N    -G, --gpus=N
      --mem=SIZE              --gres=gpu:N         -C, --constraint=TRAITS  -w, --nodelist=HOSTS
  -o, --output=FILE       -e, --error=FILE         -D, --chdir=FOLDER           --export=ALL|NONE|NAME=VALUE
  -p, --partition=NAME    -A, --account=NAME       -H, --hold               -b, --begin=TIME
Refab's guide for Slurm users lists what differs from Slurm.
"""
PARSER = OptionParser(f"{option_table()} h|help", HELP)
BAD_USAGE_STATUS = 255
HELD_POLL_SECONDS = 1.0
COMMAND_LINE = SourceLine(Path("the command line"), 0)

_OPTIONS_WITH_OWN_VARIABLE = """
    account constraint cpus-per-gpu distribution error exclusive export gpus gpus-per-node gpus-per-task gpu-bind gres
    gres-flags hint input job-name mem-per-cpu mem-per-gpu no-requeue open-mode output overcommit partition qos requeue
    reservation signal threads-per-core tres-per-task wait wckey
"""
VARIABLES = {f"SBATCH_{option.upper().replace('-', '_')}": option for option in _OPTIONS_WITH_OWN_VARIABLE.split()} | {
    "SBATCH_ARRAY_INX": "array",
    "SBATCH_CLUSTERS": "clusters",
    "SBATCH_MEM_PER_NODE": "mem",
    "SBATCH_TIMELIMIT": "time",
}
"""The variables that set an option. They override the script, and the command line overrides them."""
_FLAGS_IN_VARIABLES = ("no-requeue", "overcommit", "requeue", "wait")


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments, stop_at_first_word=True)
    problems = Problems()
    path, text = _script(line)
    options = read_options(path, "" if "wrap" in line.options else text, problems, is_strict=True)
    _override(options, line)
    given = {name: options.get(name, str) for name in ("parsable", "quiet", "test-only", "wait", "verbose")}
    folder = Path(working_folder())
    job = describe_batch_job(path, text, options, ReadContext(folder, folder, make_environment(None, "all")), problems)
    job.fields["command"] += map(literal, line.words[1:])
    if problems.missing:
        raise BadInput("\n".join(problems.missing))
    if given["test-only"] is not None:
        from refab_slurm.jobs.dry_run import check_job

        _print_warnings(problems.warnings)
        return check_job(path, job)

    gateway, submitted = submit_batch_job(path, job)
    if given["quiet"] is None:
        print(
            submitted["id"] if given["parsable"] is not None else f"Submitted batch job {submitted['id']}", flush=True
        )
        # Some tools read both streams as one and expect the id in the first line, so warnings come after it.
        _print_warnings([*problems.warnings, *submitted["warnings"]])
    return 0 if given["wait"] is None else _wait(gateway, submitted["id"])


def _script(line: CommandLine) -> tuple[Path, str]:
    """Returns the script's path and its text. Without a file, the path is the name that Slurm gives such a job."""
    if "wrap" in line.options:
        if line.words:
            raise BadInput("Script arguments not permitted with --wrap option")
        return Path("wrap"), f"#!/bin/sh\n{line.options['wrap']}\n"
    try:
        with open(line.words[0] if line.words else 0, "rb") as file:
            data = file.read(LONGEST_SCRIPT + 1)
    except OSError as error:
        raise BadInput(f"Unable to open file {line.words[0] if line.words else 'stdin'}: {error.strerror}") from None
    if not data.strip():
        raise BadInput("Batch script is empty!")
    if not data.startswith(b"#!"):
        raise BadInput(
            "This does not look like a batch script. The first line must start with #! followed by the path to an "
            "interpreter. For instance: #!/bin/sh"
        )
    if b"\0" in data:
        raise BadInput("The Slurm controller does not allow scripts that contain a NULL character '\\0'.")
    if b"\r\n" in data:
        raise BadInput("Batch script contains DOS line breaks (\\r\\n) instead of expected UNIX line breaks (\\n).")
    if re.search(rb"^#.*\r", data, re.MULTILINE):  # The lines after that carriage return would be part of the comment.
        raise BadInput("Batch script contains old Mac line breaks (\\r) instead of expected UNIX line breaks (\\n).")
    return Path(line.words[0] if line.words else "sbatch"), os.fsdecode(data)


def _override(options: SbatchOptions, line: CommandLine) -> None:
    for variable, option in VARIABLES.items():
        value = os.environ.get(variable)
        if value is not None and option in _FLAGS_IN_VARIABLES:
            if value.lower() not in ("0", "no"):
                options.override({option: ""}, SourceLine(Path(variable), 0))
        elif value:
            options.override({option: value}, SourceLine(Path(variable), 0))
    options.override({name: value for name, value in line.options.items() if name != "wrap"}, COMMAND_LINE)


def submit_batch_job(path: Path, job: BatchJob) -> tuple[Gateway, Json]:
    try:
        gateway = Gateway()
        namespace = choose_namespace(None)
        account = job.fields.get("slurm_names", {}).get("account")
        if namespace and account and not Site(gateway).ignores_account(account):
            namespace = None  # REFAB_NAMESPACE is only a default, and the gateway would let it override the account.
        body = {
            "spec": {name: value for name, value in job.fields.items() if value is not None},
            "namespace": namespace,
            "environment": make_environment(job.env, job.export),
        }
        return gateway, gateway.change("/jobs", body)
    except RefabError as error:
        if isinstance(error, BadInput):
            from refab_jobfiles.described import validated_spec

            validated_spec(SourceLine(path, 1), job.fields, job.places)  # Its error names the line of the script.
        raise RefabError(f"Batch job submission failed: {error}") from None


def _print_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        print(f"sbatch: warning: {warning}", file=sys.stderr)


def _wait(gateway: Gateway, id: str) -> int:
    """Returns the job's exit code, or the highest of an array's. It is 1 if the job ended in another way."""
    from refab_slurm.jobs.selection import JobSelection

    has_told_of_hold = False
    while True:
        try:
            progress = gateway.post(
                "/jobs/wait", {"jobs": [id], "patience": LONGEST_WAIT_SECONDS}, LONGEST_WAIT_SECONDS
            )
        except Unreachable:
            gateway.get("/status")  # This waits for a cluster that is restarting, and raises if it stays away.
            continue
        if not progress["settled"]:
            continue
        if not progress["jobs"]["held"]:
            break
        if not has_told_of_hold:
            _print_warnings([f"job {id} is held, and `refab why {id}` says why; still waiting"])
            has_told_of_hold = True
        time.sleep(HELD_POLL_SECONDS)
    if not progress["jobs"]["failed"]:
        return int(progress["jobs"]["cancelled"] > 0)
    failed = JobSelection(gateway, states={"FAILED"}).find([id])
    return max([1, *(job.exit_status[0] for job in failed)])
