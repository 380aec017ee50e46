"""Makes a Refab job from a Slurm batch script, with the variables that the script expects from Slurm.

The `sbatch` command uses this package without pydantic and the contracts, which are slow to import. So the job's spec
is a plain dictionary here, and the caller or the gateway validates it.
"""

import os
import re
import shlex
import socket
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from refab_common.errors import BadInput
from refab_common.indexes import Indexes
from refab_common.names import literal
from refab_common.slurm_lists import expand_hosts
from refab_common.text_files.source import read_source
from refab_jobfiles.context import Problems, ReadContext, SourceLine, errors_at
from refab_jobfiles.sbatch.options import SbatchOptions
from refab_jobfiles.sbatch.resources import ResourceReader
from refab_jobfiles.sbatch.values import parse_count, parse_time_limit

LONGEST_SCRIPT = 120_000
"""The script is sent in a variable, so that the job runs it as it was at submit time. That limits its size."""
LONGEST_HOST_LIST = 1024
"""The characters of one selector. Excluded hosts can be spread over several selectors."""
LONGEST_EXCLUSION = 16 * LONGEST_HOST_LIST

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_CONDITIONS = {"afterok": "ok", "afternotok": "failed", "afterany": "any"}
_NEAREST_CONDITION = {"after": "afterany", "aftercorr": "afterok", "afterburstbuffer": "afterany"}
"""Slurm's kinds of dependency that Refab lacks, each with the closest one that it has."""
_PRELUDE = (
    "PATH=${REFAB_SLURM_PATH:+$REFAB_SLURM_PATH:}$PATH; unset REFAB_SCRIPT REFAB_SLURM_PATH; "
    '[ ! . -ef "${REFAB_SANDBOX-}" ] || SLURM_SUBMIT_DIR=$PWD; '
)
"""Shell code that runs first, but after a login shell's profile, which may replace the PATH.

It puts Slurm's commands on the PATH, hides Refab's own variables, and makes a sandbox the script's submit folder.
REFAB_SCRIPT_FOLDER stays set, because `srun` keeps its record of the job's steps in that folder.
"""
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
    if len(os.fsencode(text)) > LONGEST_SCRIPT:
        raise first_line.error(f"the script is over {LONGEST_SCRIPT // 1000} kB; let a short one call it")
    if context.overrides and context.node is None:
        raise first_line.error("a batch script has no variables of its own; set its environment with --env")
    job = _TaskBuilder(options, context, problems).task(first_line, text)
    options.warn_of_unused()
    return job


def _array(text: str) -> str:
    """Drops brackets and extra commas, which Slurm ignores."""
    return re.sub(r",(?=[,%]|$)", "", re.sub(r"[\[\]]", "", text))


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
        self._set("after", "dependency", self._conditions)
        self._set("hold", "hold", lambda _: True)
        self._set("rerun", "requeue", lambda _: True)
        self._set("rerun", "no-requeue", lambda _: False)
        self._set(
            "priority", "nice", lambda text: parse_count(text[1:]) if text[:1] == "-" else -parse_count(text or "100")
        )
        self._set("append", "open-mode", lambda mode: mode.lower() == "append")
        self._set("signal", "signal", _warning_signal)
        self._selectors()
        self._slurm_names()
        listed_nodes = {host for one in fields["require"] if one.startswith("node=") for host in one[5:].split(",")}
        step_variables = ResourceReader(options, fields, len(listed_nodes)).read()
        fields["tasks"]["uses_srun"] = bool(re.search(r"^[^#\n]*\bsrun\b", text, re.MULTILINE))
        fields["stdout"] = "slurm-{submission}_{index}.out" if fields["array"] else "slurm-{job}.out"
        for field, option in (("stdin", "input"), ("stdout", "output"), ("stderr", "error")):
            self._set(field, option, partial(self._pattern, option, name=name))
        fields.setdefault("stderr", fields["stdout"])
        command, script = self._command(first_line, text)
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
        env, export = self._environment()
        env |= {f"SLURM_{key}": str(value) for key, value in slurm_variables.items() if value is not None}
        return BatchJob(fields, self._places, env | step_variables | {"REFAB_SCRIPT": script}, export)

    def _command(self, first_line: SourceLine, text: str) -> tuple[list[str], str]:
        """Returns the job's command, and the script that this command finds in REFAB_SCRIPT."""
        interpreter = text.partition("\n")[0][2:].split() if text.startswith("#!") else []
        interpreter = [word for word in interpreter if word not in ("-", "--")] or ["/bin/bash"]
        is_shell = any(os.path.basename(word) in _SHELLS for word in interpreter[:3])
        if is_shell and "BASH_SOURCE" not in text:  # That is set only for a script that is read from a file.
            return [*interpreter, "-c", 'eval "$REFAB_SCRIPT"', str(first_line.path)], _PRELUDE + text
        # Debian's sh drops exported functions from the environment. With -p, bash passes them on and skips BASH_ENV.
        has_functions = any(name.startswith("BASH_FUNC_") for name in self._context.environment)
        return [
            *(["/bin/bash", "-p"] if has_functions else ["/bin/sh"]),
            "-c",
            f'{_WRITE_SCRIPT_FILE}{_PRELUDE}exec {shlex.join(interpreter)} "$@"',
            str(first_line.path),
        ], text

    def _slurm_names(self) -> None:
        """Only the gateway knows what the partitions, the account and the QOS stand for."""
        options = self._options
        names: dict[str, object] = {option: name for option in ("account", "qos") if (name := options.get(option, str))}
        if partitions := list(filter(None, (options.get("partition", str) or "").split(","))):
            names["partitions"] = [{"name": name} for name in partitions]
        if names:
            self._fields["slurm_names"] = names

    def _selectors(self) -> None:
        options = self._options
        features = options.get("constraint", str) or ""
        if features and not re.fullmatch(r"[\w.+-]+([&,][\w.+-]+)*", features):
            options.warn("constraint", f"{features} is not a list of traits that a node must all have, and is ignored")
            features = ""
        elif features:
            options.warn("constraint", f"it runs only on nodes that have the traits {features}")
        selectors = [feature for feature in re.split("[&,]", features) if feature]
        for option, sign, limit in (("nodelist", "node=", LONGEST_HOST_LIST), ("exclude", "node!=", LONGEST_EXCLUSION)):
            selectors += [sign + hosts for hosts in options.get(option, partial(self._hosts, option, limit)) or ()]
        self._fields["require"] = selectors

    def _hosts(self, option: str, limit: int, text: str) -> list[str]:
        """Returns the hosts in lists that each fit one selector. A value with a slash names a file of hosts."""
        if "/" in text:
            self._problems.expect(self._options.place(option), "list of hosts", path := self._context.folder / text)
            text = re.sub("#.*", "", read_source(path)) if os.path.exists(path) else ""
        names = []
        length = -1
        for name in expand_hosts(text):
            length += len(name) + 1
            if length > limit:
                raise BadInput(f"written out, it is over the limit of {limit} characters; use a trait")
            names.append(name)
        lines = textwrap.wrap(" ".join(names), LONGEST_HOST_LIST, break_long_words=False, break_on_hyphens=False)
        return [line.replace(" ", ",") for line in lines]

    def _conditions(self, text: str) -> list[str]:
        if "?" in text:
            self._options.warn("dependency", "the job waits for all of the conditions, not for any one")
        conditions = []
        for part in filter(None, re.split("[,?]", text.replace("_*", ""))):
            kind, *ids = ("afterany", part) if part[:1].isdecimal() else part.lower().split(":")
            if kind == "singleton":
                self._options.warn("dependency", "singleton has no meaning here, and is ignored")
                continue
            if kind in _NEAREST_CONDITION:
                self._options.warn("dependency", f"{kind} is taken as {_NEAREST_CONDITION[kind]}")
            if not (ids and (wanted := _CONDITIONS.get(_NEAREST_CONDITION.get(kind, kind)))):
                raise BadInput(f"{part!r} is not a dependency; write it like afterok:42")
            conditions += [f"{wanted}:{id.partition('+')[0].replace('_', '.')}" for id in ids]
        return conditions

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
        return env, "all" if "ALL" in map(str.upper, words) else "none"
