"""Makes one Refab job or array from the values that a submit file's keys have at a queue statement.

`INDEX` is the character that stands in for `$(Process)`, the job's number, while the jobs are tried as an array.
"""

import math
import os
import posixpath
import re
import time
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from refab_common.contracts.matching import GPU_MEMORY
from refab_common.contracts.streams import literal
from refab_common.contracts.workflows import Task
from refab_common.errors import BadInput
from refab_common.system.shared_folders import machine_holding
from refab_common.units import KIB, MIB
from refab_jobfiles.condor.exit_policy import Condition, ExitPolicy, exit_rules, parse_condition
from refab_jobfiles.condor.expressions import evaluate
from refab_jobfiles.condor.key_reader import KeyReader
from refab_jobfiles.condor.keys import REFUSED_KEYS
from refab_jobfiles.condor.macros import INDEX
from refab_jobfiles.condor.periodic_policy import read_periodic_policy
from refab_jobfiles.condor.quoting import split_arguments, split_environment
from refab_jobfiles.condor.requirements import GPU_BOUNDS, gpu_selector, is_standard, required_of_gpus, selectors_of
from refab_jobfiles.context import ADDRESS_IS_IGNORED, as_program
from refab_jobfiles.described import validated_spec

DEFAULT_RETRIES = 2
"""HTCondor's `max_retries` for a file that has only `retry_until` or `success_exit_code`."""
_OCCASIONS = {"never": "none", "start": "begin", "complete": "end", "error": "fail", "always": "end,requeue"}
"""The values of `notification`, each with the value of Refab's option `notify`."""
_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_machine_holding = lru_cache(1024)(machine_holding)
"""It is cached because it reads the table of mounts, and one file can have many thousands of jobs."""


def _path_pattern(text: str) -> str:
    """Returns the text as a path pattern of Refab's, in which `$(Process)` has become `{index}`."""
    return literal(text).replace(INDEX, "{index}")


def _split_list(text: str) -> list[str]:
    return [part.strip() for part in re.split(r"[,\n]", text.strip('"')) if part.strip()]


def _boolean(text: str) -> bool:
    if (value := evaluate(text, {"yes": True, "no": False, "t": True, "f": False})) is None:
        raise BadInput(f"must be true or false, not {text!r}")
    return bool(value)


def _may_be_true(text: str) -> bool:
    return text.lower() != "false"


def _moment(text: str) -> float:
    """Reads seconds since 1970, or an expression such as `time() + 600`."""
    now = int(time.time())
    value = evaluate(re.sub(r"(?i)\btime\s*\(\s*\)", "CurrentTime", text), {"currenttime": now, "qdate": now})
    if not isinstance(value, int | float):
        raise BadInput(f"Refab cannot evaluate {text}; give seconds since 1970, or write it like time() + 600")
    return value


class TaskBuilder(KeyReader):
    """The builder of one job. Each of its methods turns some related keys into fields of the spec."""

    def task(self, array: str | None) -> Task:
        """Returns the job, with its environment. `array` gives an array's indexes, such as `0-9`."""
        fields = self._fields
        # A universe is HTCondor's word for a kind of job. `vanilla` is the ordinary kind.
        universe = self._get("universe", str.lower) or "vanilla"
        self._folder = Path(os.path.normpath(self._context.folder / (self._get("initialdir", str) or ".")))
        if "initialdir" in self._places:
            self._described.expect(self._places["initialdir"], "folder", self._folder)
        fields |= {"folder": str(self._folder), "array": array, "local": universe in ("local", "scheduler")}
        if self._get("noop_job", _boolean):
            return self._noop_task()
        for key, advice in REFUSED_KEYS.items():
            if self._get(key, str, may_vary=True):
                raise self._places[key].error(f"{key} is not supported; {advice}")
        if universe not in ("vanilla", "docker", "container", "local", "scheduler", "parallel"):
            self._warn("universe", f"{universe} has no meaning here, so the job runs as a vanilla one")
        for field, key in (("cpus", "request_cpus"), ("gpus", "request_gpus"), ("retries", "max_retries")):
            self._set(field, key, self._number(key))
        fields["cpus"] = fields.get("cpus") or None
        self._set("memory_bytes", "request_memory", self._number("request_memory", MIB))
        for key in ("allowed_job_duration", "allowed_execute_duration"):
            self._limit_time(key, self._get(key, self._number(key)))
        if universe == "parallel":
            self._set("gang", "machine_count", self._number("machine_count"))
        self._set("priority", "priority", self._number("priority"))
        self._set("hold", "hold", _boolean)
        self._set("name", "batch_name", lambda text: text.strip('"'))
        self._set("require", "requirements", self._selectors)
        self._notification()
        if fields.get("gpus"):  # HTCondor, too, ignores these keys in a job without GPUs.
            fields["require"] = [*(fields.get("require") or ()), *self._gpu_selectors()]
        self._exit_policy()
        self._periodic_policy()
        self._deferral()
        self._streams()
        self._software()
        self._credentials()
        if not fields["local"]:
            self._transfer()
        erases_output = self._get("erase_output_and_error_on_restart", _boolean) is not False
        if (fields.get("stdout") or fields.get("stderr")) and erases_output and not self._has_checkpoints():
            fields["retry_output"] = "replace"
        fields["command"] = self._command()
        env, export = self._environment()
        if INDEX in "".join([*fields["command"], *fields.get("variables", {}).values()]):
            fields |= {"templated": True, "command": list(map(_path_pattern, fields["command"]))}
            fields["variables"] = {name: _path_pattern(value) for name, value in fields["variables"].items()}
        return Task(spec=validated_spec(self._queue_line, fields, self._places), env=env, export=export)

    def _noop_task(self) -> Task:
        """Returns a job that ends at once, and touches none of the files that the real one would."""
        if self._get("noop_job_exit_signal", str):
            raise self._places["noop_job_exit_signal"].error("noop_job_exit_signal is not supported; give an exit code")
        code = self._get("noop_job_exit_code", self._number("noop_job_exit_code"))
        self._fields["command"] = ["/bin/sh", "-c", f"exit {code}"] if code else ["true"]
        self._set("hold", "hold", _boolean)
        self._set("name", "batch_name", lambda text: text.strip('"'))
        return Task(spec=validated_spec(self._queue_line, self._fields, self._places), export="none")

    def _deferral(self) -> None:
        self._set("begin", "deferral_time", _moment)
        if "begin" in self._fields and (window := self._get("deferral_window", self._number("deferral_window"))):
            self._fields["start_by"] = self._fields["begin"] + window
            self._places["start_by"] = self._places["deferral_window"]

    def _periodic_policy(self) -> None:
        for key in ("periodic_remove", "periodic_hold"):
            if not (policy := self._get(key, read_periodic_policy)):
                continue
            if policy.others:
                advice = "for a time limit, write JobStatus == 2 && time() - EnteredCurrentStatus > SECONDS"
                raise self._places[key].error(f"{key}: Refab cannot evaluate {policy.others[0]}; {advice}")
            for condition in policy.clean_ups:
                self._warn(key, f"Refab does not evaluate {condition}, so that part is ignored")
            if policy.time_limit and key == "periodic_hold" and self._get("periodic_release", _may_be_true):
                self._warn(key, "a job that reaches this time limit fails, and periodic_release does not restart it")
            self._limit_time(key, policy.time_limit)

    def _limit_time(self, key: str, seconds: float | None) -> None:
        """Several keys can limit the time, and the shortest limit counts."""
        if seconds is not None and seconds < self._fields.get("time_limit", math.inf):
            self._fields["time_limit"] = seconds
            self._places["time_limit"] = self._places[key]

    def _selectors(self, expression: str) -> list[str]:
        selectors, others = selectors_of(expression)
        for condition in others:
            self._warn("requirements", f"{condition} is not a filter on labels, and is ignored")
        for selector in selectors:
            if not is_standard(selector):
                self._warn("requirements", f"it runs only on nodes whose labels meet {selector}")
        return selectors

    def _notification(self) -> None:
        if when := self._get("notification", lambda text: text.strip('"').lower()):
            self._fields["notify"] = _OCCASIONS.get(when)
            if when not in _OCCASIONS:
                self._warn("notification", f"{when} is ignored; write Never, Start, Complete, Error or Always")
        if self._get("notify_user", str, may_vary=True):
            self._warn("notify_user", ADDRESS_IS_IGNORED)

    def _gpu_selectors(self) -> list[str]:
        selectors = self._get("require_gpus", required_of_gpus) or []
        bounds = [self._get(key, partial(gpu_selector, *bound)) for key, bound in GPU_BOUNDS.items()]
        if size := self._get("gpus_minimum_memory", self._number("gpus_minimum_memory", MIB)):
            selectors.append(f"{GPU_MEMORY}>={size // MIB}")
        return selectors + [str(bound) for bound in bounds if bound]

    def _exit_policy(self) -> None:
        """As in HTCondor, `max_retries` and its relatives are further reasons for a job to leave the queue."""
        remove = self._get("on_exit_remove", parse_condition)
        until = self._get("retry_until", lambda text: parse_condition(re.sub(r"^[0-9]+$", r"ExitCode =?= \g<0>", text)))
        success = self._get("success_exit_code", self._number("success_exit_code"))
        reasons_to_leave = [one for one in (remove, until) if one]
        if until or success is not None or (remove and "retries" in self._fields):
            retries = self._fields.pop("retries", DEFAULT_RETRIES)
            reasons_to_leave = [one.false_if_undefined() for one in reasons_to_leave]
            reasons_to_leave.append(parse_condition(f"NumJobCompletions > {retries} || ExitCode =?= {success or 0}"))
        hold = self._get("on_exit_hold", parse_condition)
        release = self._get("periodic_release", self._release_condition)
        subcode = self._get("on_exit_hold_subcode", self._number("on_exit_hold_subcode")) if release else None
        if reasons_to_leave or hold or release:
            self._fields["exit_rules"] = exit_rules(ExitPolicy(tuple(reasons_to_leave), hold, release, subcode or 0))

    def _release_condition(self, text: str) -> Condition | None:
        """A warning is enough if Refab cannot evaluate it, because a job that stays held gives no wrong result."""
        try:
            return parse_condition(text, is_on_hold=True)
        except BadInput as error:
            self._warn("periodic_release", f"it is ignored, so a held job waits for `refab release ID`: {error}")
            return None

    def _streams(self) -> None:
        for field, key in (("stdin", "input"), ("stdout", "output"), ("stderr", "error")):
            self._set(field, key, lambda path: None if path == "/dev/null" else _path_pattern(path), may_vary=True)
        if stdin := self._get("input", str, may_vary=True):
            self._expect("input", "input", stdin)

    def _software(self) -> None:
        self._set("container", "docker_image", lambda image: image if _URL.match(image) else f"docker://{image}")
        self._set("container", "container_image", lambda image: image.strip('"').removeprefix("file://"))
        image = self._fields.get("container", "")
        if _URL.match(image) and not image.startswith(("docker://", "oras://", "library://")):
            self._warn("container_image", f"Refab does not fetch {image}; put the image on the nodes and give its path")
        elif image and not _URL.match(image) and not image.startswith("/"):
            self._fields["container"] = os.path.normpath(self._folder / image)
            self._expect("container_image", "image", image)

    def _credentials(self) -> None:
        proxy = self._get("x509userproxy", str)
        if self._get("use_x509userproxy", _boolean) and not proxy:
            proxy = self._context.environment.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.geteuid()}"
        files = {"X509_USER_PROXY": proxy, "BEARER_TOKEN_FILE": self._get("scitokens_file", str)}
        self._fields["credentials"] = {name: str(self._folder / path) for name, path in files.items() if path}

    def _transfer(self) -> None:
        """Sets up the sandbox and its files. A file that says nothing about transfers has none."""
        fields = self._fields
        should = self._get("should_transfer_files", str.lower)
        if should not in (None, "yes", "no", "if_needed", "true", "false"):
            raise self._places["should_transfer_files"].error("should_transfer_files is YES, NO or IF_NEEDED")
        if should in ("no", "false"):
            return
        inputs = self._get("transfer_input_files", _split_list, may_vary=True) or []
        outputs = self._get("transfer_output_files", _split_list, may_vary=True)
        remaps = self._get("transfer_output_remaps", _remaps, may_vary=True) or {}
        self._set("checkpoint_exit_code", "checkpoint_exit_code", self._number("checkpoint_exit_code"))
        self._set("checkpoint_files", "transfer_checkpoint_files", _split_list)
        if self._get("when_to_transfer_output", str.lower) == "on_exit_or_evict":
            fields["checkpoint_signal"] = self._get("kill_sig", str) or "TERM"
        if not (should or inputs or outputs is not None or remaps or self._has_checkpoints()):
            return
        fields["sandbox"] = True
        keeps_paths = self._get("preserve_relative_paths", _boolean)
        self._set("disk_bytes", "request_disk", self._number("request_disk", KIB))

        def sandbox_path(path: str) -> str:
            if keeps_paths and not posixpath.normpath(path).startswith(("/", "..")):
                return posixpath.normpath(path)
            return "." if path.endswith("/") else posixpath.basename(path)

        inputs = [path.removeprefix("file://") for path in inputs]
        for url in filter(_URL.match, inputs):
            advice = "download it and give its path, or take it off the list and let the job fetch it"
            self._refuse("transfer_input_files", f"Refab does not fetch {url}; {advice}")
        inputs = [path for path in inputs if not _URL.match(path)]
        for path in inputs:
            self._expect("transfer_input_files", "input", path)
        # A remap gives an output another path. Those that match no listed output are for files that need not exist.
        has_remaps = bool(remaps)
        targets = {}
        for path in outputs or ():
            targets[path] = remaps.pop(sandbox_path(path), "") or remaps.pop(path, sandbox_path(path))
        moves = [(path, target, False) for path, target in targets.items()]
        moves += [(path, target, True) for path, target in remaps.items()]
        fields["new_files"] = "top" if outputs is None else "none"
        rebase = self._widen_folder([target for _, target, _ in moves])
        fields["inputs"] = [{"source": rebase(path), "target": _path_pattern(sandbox_path(path))} for path in inputs]
        fields["outputs"] = [
            {"source": _path_pattern(path), "target": rebase(target, relative=True), "optional": optional}
            for path, target, optional in moves
        ]
        self._places["outputs"] = self._places.get("transfer_output_remaps", self._queue_line)
        if should in ("yes", "true"):
            return
        if has_remaps or self._has_checkpoints():
            if should:
                self._warn("should_transfer_files", "the job has remaps or checkpoints, so it always gets a sandbox")
            return
        # A file that leaves the key out, and relies on a transfer to move its files, would not work in place.
        is_moved = any(posixpath.normpath(path) != sandbox_path(path) for path in (*inputs, *(outputs or ())))
        if should or not (is_moved or fields.get("container")):
            with suppress(OSError):  # A missing folder has been noted already.
                fields["folder_inode"] = os.stat(fields["folder"]).st_ino
                fields["folder_machine"] = _machine_holding(Path(fields["folder"]))

    def _has_checkpoints(self) -> bool:
        return any(map(self._fields.get, ("checkpoint_exit_code", "checkpoint_files", "checkpoint_signal")))

    def _widen_folder(self, targets: list[str]) -> Callable[..., str]:
        """Moves the job's folder up until it holds every output, because outputs cannot land outside it.

        It goes no higher than the submitter's folder. The returned function rewrites a path for the new folder.
        """
        folder = self._folder
        fields = self._fields
        for target in filter(_URL.match, targets):
            self._refuse("transfer_output_remaps", f"Refab does not send outputs to {target}; give a path")
        common_folder = Path(os.path.commonpath([folder, *(os.path.normpath(folder / target) for target in targets)]))
        is_allowed = common_folder.is_relative_to(self._context.root)
        if common_folder != folder and (fields["new_files"] != "none" or not is_allowed):
            need = "list transfer_output_files" if is_allowed else f"submit from {common_folder}"
            self._refuse("transfer_output_remaps", f"an output would land outside {folder}; {need}")

        def rebase(path: str, relative: bool = False) -> str:
            moved = os.path.relpath(folder / path, common_folder) + ("/" if path.endswith("/") else "")
            return _path_pattern(moved if relative or (common_folder != folder and not os.path.isabs(path)) else path)

        for stream in ("stdin", "stdout", "stderr"):
            if fields.get(stream) and common_folder != folder:
                fields[stream] = posixpath.join(literal(os.path.relpath(folder, common_folder)), fields[stream])
        fields["folder"] = str(common_folder)
        return rebase

    def _expect(self, key: str, what: str, path: str) -> None:
        """Notes the file that the key names as missing unless it exists. For an array, job 0's file is checked."""
        self._described.expect(self._places.get(key, self._queue_line), what, self._folder / path.replace(INDEX, "0"))

    def _command(self) -> list[str]:
        if shell := self._get("shell", str, may_vary=True):
            return ["/bin/sh", "-c", shell]
        return [self._program(), *(self._get("arguments", split_arguments, may_vary=True) or ())]

    def _program(self) -> str:
        """Returns the command's first word, and decides whether that program is sent to the sandbox."""
        fields = self._fields
        start = self._context.folder
        if not (program := self._get("executable", str)) and fields.get("container"):
            problem = "Refab does not use an image's entry point; name the program with `executable = /PATH/IN/IMAGE`"
            self._refuse("container", problem)
            return "ENTRYPOINT"
        if not program:
            raise self._queue_line.error("there is no executable; add `executable = PROGRAM` before this line")
        is_transferred = self._get("transfer_executable", _boolean)
        is_in_image = fields.get("container") and program.startswith("/") and not is_transferred
        if is_transferred is not False and not is_in_image:
            self._described.expect(self._places["executable"], "program", start / program)
            program = as_program(program) if fields["folder"] == str(start) else os.path.normpath(start / program)
        if fields.get("sandbox"):
            # The node's own copy of a system program fits its libraries.
            is_system = program.startswith(("/bin/", "/usr/", "/sbin/"))
            fields["send_program"] = not (is_in_image or is_system) if is_transferred is None else is_transferred
        return program

    def _environment(self) -> tuple[dict[str, str], Any]:
        """Returns the job's variables, and the value of `export`. Variables that vary by index go into the spec."""
        env = self._get("environment", split_environment, may_vary=True) or {}
        self._fields["variables"] = {name: env.pop(name) for name in list(env) if INDEX in env[name]}
        wanted = (self._get("getenv", str) or "false").replace(",", " ").replace(";", " ").split()
        if len(wanted) == 1 and wanted[0].lower() in ("true", "false", "yes", "no", "t", "f"):
            return env, "all" if _boolean(wanted[0]) else "none"
        included = [word.upper() for word in wanted if not word.startswith("!")] or ["*"]
        excluded = [word[1:].upper() for word in wanted if word.startswith("!")]

        def is_inherited(name: str) -> bool:
            matches = partial(fnmatchcase, name.upper())
            return any(map(matches, included)) and not any(map(matches, excluded))

        return {name: value for name, value in self._context.environment.items() if is_inherited(name)} | env, "none"


def _remaps(text: str) -> dict[str, str]:
    """Reads `transfer_output_remaps`, which gives output files other paths.

    A target that ends in a slash is a folder, in which the file keeps its name.
    """
    pairs = [re.split(r"(?<!\\)=", part, maxsplit=1) for part in re.split(r"(?<!\\);", text.strip('"')) if part.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise BadInput('write it like "NAME = PATH; OTHER = PATH"')
    plain = [[re.sub(r"\\([=;])", r"\1", side.strip()) for side in pair] for pair in pairs]
    return {name: path + posixpath.basename(name) if path.endswith("/") else path for name, path in plain}
