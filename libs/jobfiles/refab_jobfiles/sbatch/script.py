"""Makes a Refab job from a Slurm batch script, with the variables that the script expects from Slurm.

The `sbatch` command uses this package without pydantic and the contracts, which are slow to import. So the job's spec
is a plain dictionary here, and the caller or the gateway validates it.
"""

import os
import re
import shlex
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from refab_common.errors import BadInput
from refab_common.indexes import Indexes
from refab_common.job_environment.process_settings import RESOURCES, SOFT_LIMITS, own_process_settings
from refab_common.names import literal
from refab_jobfiles.context import Problems, ReadContext, SourceLine, errors_at
from refab_jobfiles.sbatch.mail import read_mail_options
from refab_jobfiles.sbatch.moments import parse_future_moment
from refab_jobfiles.sbatch.node_selection import parse_constraint, read_selectors
from refab_jobfiles.sbatch.options import SbatchOptions
from refab_jobfiles.sbatch.refusals import check_options
from refab_jobfiles.sbatch.resources import ResourceReader
from refab_jobfiles.sbatch.srun_calls import FAILING_FUNCTION, RUNNING_FUNCTION, has_only_plain_calls, names_srun
from refab_jobfiles.sbatch.start_conditions import parse_dependencies, read_deadline
from refab_jobfiles.sbatch.values import parse_integer, parse_time_limit

LONGEST_SCRIPT = 120_000
"""The script is sent in a variable, so that the job runs it as it was at submit time. That limits its size."""

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_PRELUDE = (
    "PATH=${REFAB_SLURM_PATH:+$REFAB_SLURM_PATH:}$PATH; unset REFAB_SCRIPT REFAB_SLURM_PATH; "
    '[ ! . -ef "${REFAB_SANDBOX-}" ] || SLURM_SUBMIT_DIR=$PWD; '
    '{ export SLURM_TASK_PID=$$ SLURM_JOB_USER="$(command -p id -un)" SLURM_JOB_UID="$(command -p id -u)" '
    'SLURM_JOB_GID="$(command -p id -g)"; } 2>/dev/null; '
)
"""Shell code that runs first, but after a login shell's profile, which may replace the PATH.

It puts Slurm's commands on the PATH, hides Refab's own variables, and makes a sandbox the script's submit folder.
It also sets the variables about the job's Unix user, whom only the node knows.
REFAB_SCRIPT_FOLDER stays set, because `srun` keeps its record of the job's steps in that folder.
"""
_IN_LOGIN_SHELL = ["/bin/bash", "-l", "-c", 'exec "$0" "$@"']
_VARIABLES_OF_OPTIONS = {
    "CPUS_PER_GPU": "cpus-per-gpu",
    "GPU_FREQ": "gpu-freq",
    "JOB_DEPENDENCY": "dependency",
    "NTASKS_PER_CORE": "ntasks-per-core",
    "NTASKS_PER_SOCKET": "ntasks-per-socket",
    "PROFILE": "profile",
    "THREADS_PER_CORE": "threads-per-core",
}
"""The SLURM_ variables that only repeat an option. The scheduler sets those that an override can change."""
_WRITE_SCRIPT_FILE = (
    'set -- "$REFAB_SCRIPT_FOLDER/slurm_script" "$@"; '
    'command -p mkdir -m 700 "$REFAB_SCRIPT_FOLDER" && printf %s "$REFAB_SCRIPT" > "$1" || exit 126; '
)
"""Shell code that writes the script to a file, for scripts that need one. The worker's launcher removes the folder."""


class BatchJob(NamedTuple):
    fields: dict[str, Any]
    """The fields of the job's `JobSpec`. None stands for the default."""
    places: dict[str, SourceLine]
    """Where each field was set, for errors."""
    env: dict[str, str]
    export: Literal["all", "none"]


def describe_batch_job(
    path: Path, text: str, options: SbatchOptions, context: ReadContext, problems: Problems
) -> BatchJob:
    first_line = SourceLine(path, 1)
    if len(text.encode(errors="surrogateescape")) > LONGEST_SCRIPT:
        raise first_line.error(f"the script is over {LONGEST_SCRIPT // 1000} kB; let a short one call it")
    if context.overrides and context.node is None:
        raise first_line.error("a batch script has no variables of its own; set its environment with --env")
    job = _TaskBuilder(options, context, problems).task(first_line, text)
    check_options(options)
    options.warn_of_unused()
    if re.fullmatch(r"\[.*\|.*\]", options.given.get("constraint", [""])[0]):
        # The brackets ask for the same one of the traits on all nodes, which is certain only on a single node.
        if job.fields["gang"]:
            raise options.place("constraint").error("--constraint: on several nodes, name just one of these traits")
        job.fields["tasks"]["most_nodes"] = 1
    return job


def _array(text: str) -> str:
    """Drops brackets and extra commas, which Slurm ignores."""
    return re.sub(r",(?=[,%]|$)", "", re.sub(r"[\[\]]", "", text))


def _appends(mode: str) -> bool:
    if not (mode and ("append".startswith(mode.lower()) or "truncate".startswith(mode.lower()))):
        raise BadInput(f"it is append or truncate, not {mode!r}")
    return mode[0] in "aA"


def _propagated_limits(text: str) -> str | None:
    """Returns the soft limits that the job takes from this process, or None for all of them."""
    names = set(text.lower().split(",")) - {"none"}
    if names & {"", "all"}:
        return None
    if unknown := names - RESOURCES.keys():
        raise BadInput(f"{min(unknown)} is not a resource limit; write ALL, NONE or a list like STACK,NOFILE")
    return ",".join(one for one in own_process_settings()[SOFT_LIMITS].split(",") if one.partition("=")[0] in names)


def _reservation(text: str) -> str | None:
    if "," in text:
        raise BadInput("a job can use only one reservation")
    return text or None


def _warning_signal(text: str) -> str:
    """With `B:`, Slurm signals only the batch shell, and otherwise only the tasks that `srun` has started."""
    if not (match := re.fullmatch(r"(?:([RB]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text.upper())):
        raise BadInput(f"{text!r} is not a signal with a time; write it like B:USR1@60")
    return f"{'' if 'B' in (match[1] or '') else 'tasks:'}{match[2]}@{max(1, int(match[3] or 60))}s"


class _TaskBuilder:
    """The builder of a script's job. It collects the fields of the spec, and the line that set each for errors."""

    def __init__(self, options: SbatchOptions, context: ReadContext, problems: Problems) -> None:
        self._options = options
        self._context = context
        self._problems = problems
        self._fields: dict[str, Any] = {}
        self._places: dict[str, SourceLine] = {}

    def _set(self, field: str, option: str, convert: Callable[[str], object]) -> None:
        if (value := self._options.get(option, convert)) is not None:
            self._fields[field] = value
            self._places[field] = self._options.place(option)

    def task(self, first_line: SourceLine, text: str) -> BatchJob:
        fields, options, context = self._fields, self._options, self._context
        folder = os.path.normpath(context.folder / (options.get("chdir", str) or "."))
        name = options.get("job-name", str) or first_line.path.name
        fields |= {"folder": folder, "name": name if context.node is None else None, "templated": True}
        self._set("array", "array", _array)
        fields["array"] = context.array or fields.get("array") or None
        self._set("time_limit", "time", parse_time_limit)
        self._start_conditions()
        self._set("hold", "hold", lambda _: True)
        self._set("rerun", "requeue", lambda _: True)
        self._set("rerun", "no-requeue", lambda _: False)
        self._set("priority", "nice", lambda text: -parse_integer(text or "100"))
        self._set("append", "open-mode", _appends)
        fields["retry_output"] = None if fields.get("append") else "replace"
        self._set("comment", "comment", lambda text: text or None)
        self._set("reservation", "reservation", _reservation)
        self._set("exclusive", "exclusive", lambda _: True)
        self._set("prefer", "prefer", parse_constraint)
        self._set("signal", "signal", _warning_signal)
        fields["require"] = read_selectors(options, context.folder, self._problems)
        fields["notify"] = read_mail_options(options)
        self._slurm_names()
        listed_nodes = {host for one in fields["require"] if one.startswith("node=") for host in one[5:].split(",")}
        step_variables = ResourceReader(options, fields, len(listed_nodes)).read()
        fields["tasks"]["uses_srun"] = names_srun(text)
        fields["stdout"] = "slurm-{submission}_{index}.out" if fields["array"] else "slurm-{job}.out"
        for field, option in (("stdin", "input"), ("stdout", "output"), ("stderr", "error")):
            self._set(field, option, partial(self._pattern, option, name=name))
        fields.setdefault("stderr", fields["stdout"])
        command, script = self._command(first_line, text)
        env, export = self._environment()
        if export == "none" and options.get("get-user-env", str) is not None:
            command = [*_IN_LOGIN_SHELL, *command]
        fields["command"] = list(map(literal, command))
        fields["variables"] = dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), "{slurm_id}")
        fields["variables"] |= dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), "{node}")
        if fields["array"]:
            fields["variables"] |= {"SLURM_ARRAY_JOB_ID": "{submission}", "SLURM_ARRAY_TASK_ID": "{index}"}
        slurm_variables = {"JOB_NAME": name, "SUBMIT_DIR": context.folder, "SUBMIT_HOST": socket.gethostname()}
        if fields["array"]:
            with errors_at(self._places.get("array", first_line)):
                indexes = Indexes.parse(fields["array"].partition("%")[0])
            step = re.search(r":([0-9]+)", fields["array"])
            slurm_variables |= {"ARRAY_TASK_MIN": indexes.ranges[0][0], "ARRAY_TASK_MAX": indexes.ranges[-1][1]}
            slurm_variables |= {"ARRAY_TASK_COUNT": len(indexes), "ARRAY_TASK_STEP": step[1] if step else 1}
        slurm_variables |= {"CLUSTER_NAME": "refab", "PRIO_PROCESS": 0}
        slurm_variables |= {
            key: options.given[one][0] for key, one in _VARIABLES_OF_OPTIONS.items() if one in options.given
        }
        slurm_variables["OVERCOMMIT"] = 1 if "overcommit" in options.given else None
        env |= {f"SLURM_{key}": str(value) for key, value in slurm_variables.items() if value is not None}
        return BatchJob(fields, self._places, env | step_variables | {"REFAB_SCRIPT": script}, export)

    def _start_conditions(self) -> None:
        fields = self._fields
        self._set("after", "dependency", partial(parse_dependencies, is_array=bool(fields["array"])))
        if len(set(fields.get("after", ()))) > 1:
            fields["after_any"] = "?" in self._options.given["dependency"][0]
        if "singleton" in fields.get("after", ()):
            fields |= {"singleton": True, "after": [one for one in fields["after"] if one != "singleton"]}
        if self._options.given.get("kill-on-invalid-dep", [""])[0].lower() == "yes":
            self._options.get("kill-on-invalid-dep", str)  # Refab always cancels such a job.
        self._set("begin", "begin", parse_future_moment)
        fields |= read_deadline(self._options, fields.get("time_limit"))

    def _command(self, first_line: SourceLine, text: str) -> tuple[list[str], str]:
        """Returns the job's command, and the script that this command finds in REFAB_SCRIPT."""
        interpreter = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
        interpreter = [word for word in interpreter if word not in ("-", "--")] or ["/bin/bash"]
        is_shell = any(os.path.basename(word) in _SHELLS for word in interpreter[:3])
        if is_shell and "BASH_SOURCE" not in text:  # That is set only for a script that is read from a file.
            prelude = self._srun_function(text) + _PRELUDE
            return [*interpreter, "-c", 'eval "$REFAB_SCRIPT"', str(first_line.path)], prelude + text
        # Debian's sh drops exported functions from the environment. With -p, bash passes them on and skips BASH_ENV.
        has_functions = any(name.startswith("BASH_FUNC_") for name in self._context.environment)
        return [
            *(["/bin/bash", "-p"] if has_functions else ["/bin/sh"]),
            "-c",
            f'{_WRITE_SCRIPT_FILE}{_PRELUDE}exec {shlex.join(interpreter)} "$@"',
            str(first_line.path),
        ], text

    def _srun_function(self, text: str) -> str:
        """Returns the shell code that stands in for `srun`. If that can do the work, any worker can run the job."""
        tasks = self._fields["tasks"]
        if not tasks["uses_srun"]:
            return ""
        if tasks["count"] == 1 and has_only_plain_calls(text):
            tasks["uses_srun"] = False
            return RUNNING_FUNCTION
        return FAILING_FUNCTION

    def _slurm_names(self) -> None:
        """Only the gateway knows what the partitions, the account and the QOS stand for."""
        options = self._options
        names: dict[str, object] = {option: name for option in ("account", "qos") if (name := options.get(option, str))}
        if partitions := list(filter(None, (options.get("partition", str) or "").split(","))):
            names["partitions"] = [{"name": name} for name in partitions]
        if names:
            self._fields["slurm_names"] = names

    def _pattern(self, option: str, path: str, name: str) -> str:
        """Turns a file name with Slurm's placeholders, such as `%j`, into one with Refab's, such as `{job}`."""

        def fill(match: re.Match[str]) -> str:
            width = f":0{min(int(match[1]), 10)}" if match[1].strip("0") else ""
            user = self._context.environment.get("USER") or str(os.geteuid())
            job = f"{{slurm_id{width}}}" if self._fields["array"] else f"{{submission{width}}}"
            known = {"j": job, "J": job, "A": f"{{submission{width}}}", "a": f"{{index{width}}}", "N": "{node}"}
            known |= {"x": literal(name[:256]), "u": literal(user), "n": "0", "t": "0", "s": "batch", "%": "%"}
            if match[2] not in known:
                self._options.warn(option, f"{match[0]} has no meaning here, and stays as it is")
            return known.get(match[2], match[0])

        if path.lower() == "none":
            return "/dev/null"
        return literal(path.replace("\\", "")) if "\\" in path else re.sub("%([0-9]{0,9})(.)", fill, literal(path))

    def _environment(self) -> tuple[dict[str, str], Any]:
        env = {}
        words = self._options.get("export", lambda text: text.split(",")) or ["ALL"]
        for word in words:
            name, is_set, value = word.partition("=")
            if is_set or name in self._context.environment:
                env[name] = value if is_set else self._context.environment[name]
        if (limits := self._options.get("propagate", _propagated_limits)) is not None:
            env[SOFT_LIMITS] = limits
        return env, "all" if "ALL" in map(str.upper, words) else "none"
