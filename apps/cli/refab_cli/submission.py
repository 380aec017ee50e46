"""Works out what `refab submit` and `refab run` send, from a command or a file and the options beside it.

A `Task` is one job or array, with its environment, image and namespace. A `Described` is all that a job file says, as a
list of workflow nodes that hold tasks.
"""

import os
import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from refab import Client, Terminal, Unreachable
from refab.calls.workflows import check_complete, read_job_file
from refab.submission import choose_image, choose_namespace, full_path, make_spec, names_a_file, working_folder
from refab_cli.job_file_detection import file_kind, may_be_program
from refab_cli.job_flags import SANDBOX_OPTIONS, GivenOptions, parse_variables
from refab_cli.output import notice, print_warnings
from refab_common.contracts.requests.scheduler import Submitted
from refab_common.contracts.streams import literal
from refab_common.contracts.workflows import Source, Task
from refab_common.errors import BadInput
from refab_common.job_options.value_types import is_auto
from refab_common.submission.job_option_table import JOB_OPTIONS
from refab_common.validation import checked

if TYPE_CHECKING:
    from refab_jobfiles.described import Described

_WORKFLOW_OPTIONS = {"name", "namespace", "env", "export", "notify", "notify_via"}
"""The job options that can also be given beside a workflow."""


def describe_job(
    options: GivenOptions,
    command: list[str] | None,
    from_file: Task | None = None,
    hold: bool = False,
    terminal: Terminal | None = None,
) -> Task:
    """Returns the job that results when the options override what a file says."""
    for_spec = {keyword: value for keyword, value in options.items() if JOB_OPTIONS[keyword].field}
    if is_auto(options.get("memory")):
        del for_spec["memory"]
    if terminal:
        for_spec |= {"terminal": terminal, "rerun": False}
    spec = make_spec(from_file.spec if from_file else None, command, hold=hold or None, **for_spec)
    variables = dict(from_file.env if from_file else {})
    if terminal and "TERM" in os.environ:  # It describes the terminal, so `--export none` does not hold it back.
        variables["TERM"] = os.environ["TERM"]
    export = (options.get("export") or (from_file.export if from_file else "all")).lower()
    if export not in ("all", "none"):
        raise BadInput(f"--export is all or none, not {export!r}")
    return checked(
        Task,
        spec=spec,
        env=variables | parse_variables(options.get("env"), "--env"),
        export=export,
        image=options.get("image", from_file and from_file.image),
        namespace=choose_namespace(options.get("namespace", from_file and from_file.namespace)),
    )


def _connect(task: Task | None) -> Client:
    try:
        return Client()
    except Unreachable:
        if task:
            choose_image(task.spec, task.image)  # This reports a broken image file even if no cluster is running.
        raise


def submit_job(task: Task, auto_memory: bool, id: str | None = None) -> tuple[Client, Submitted]:
    client = _connect(task)
    spec = client.with_suggested_memory(task.spec, tell=notice) if auto_memory else task.spec
    submitted = client.submit_spec(
        spec, image=task.image, namespace=task.namespace, env=task.env, export=task.export, id=id
    )
    print_warnings(submitted.warnings)
    return client, submitted


class JobFile:
    """A file given to `refab submit`, together with the options that override what it says."""

    def __init__(self, words: list[str], options: GivenOptions, variables: list[str] | None, hold: bool) -> None:
        self._path = Path(words[0])
        self._arguments = words[1:]
        self._options = dict(options)
        self._hold = hold
        macros = parse_variables(variables, "--var")
        self._source = checked(Source, path=os.path.abspath(self._path), folder=working_folder(), variables=macros)
        # As under HTCondor or Slurm, a sandbox gives back the files that the job makes without their being named.
        kind = file_kind(self._path) if SANDBOX_OPTIONS.intersection(self._overriding()) else None
        if kind == "sbatch":
            self._options.setdefault("new_files", "all")
        elif kind in ("dag", "submit"):
            self._source.variables.setdefault("should_transfer_files", "YES")
            self._options.pop("sandbox", None)

    def _overriding(self) -> list[str]:
        """Returns the keywords of the options that were given a value."""
        return [keyword for keyword, value in self._options.items() if value != ""]

    def read(self, id: str | None = None, every_node: bool = False) -> "Described":
        """Reads the file and applies the options. `id` and `every_node` are explained in `ReadContext`."""
        try:
            described = read_job_file(self._source, id, self._options.get("array"), every_node)
        except BadInput as error:
            if self._path.suffix.lower() in (".yaml", ".yml") or not may_be_program(self._path):
                raise
            raise BadInput(f"{error}\nTo run it as a command: refab submit -- {shlex.quote(str(self._path))}") from None
        if described.is_workflow:
            for keyword in self._overriding():
                if keyword not in _WORKFLOW_OPTIONS:
                    flag = JOB_OPTIONS[keyword].flag
                    raise BadInput(f"{flag} is for a job, and {self._path} is a workflow; set it there")
            return described.with_notify(self._options.get("notify"), self._options.get("notify_via"))
        options = dict(self._options)
        is_script = any(node.job and node.job.spec.tasks for node in described.nodes)
        if is_script and re.fullmatch(r"[0-9]+", time := str(options.get("time", "")).strip()):
            described.warn(None, f"--time {time} means seconds here, and minutes to Slurm; write {time}s or {time}m")
        if len(described.nodes) > 1 and names_a_file(options.get("image", "")):
            # These jobs run as a workflow, in which a relative path would start at each job's own folder.
            options["image"] = full_path(options["image"])
        hold = self._hold and len(described.nodes) == 1  # Several jobs are held as a whole workflow.
        nodes = [
            node.model_copy(update={"job": describe_job(options, None, self._with_arguments(node.job), hold)})
            for node in described.nodes
        ]
        auto_memory = is_auto(options["memory"]) if "memory" in options else described.auto_memory
        return replace(described, nodes=nodes, auto_memory=auto_memory)

    def _with_arguments(self, task: Task | None) -> Task | None:
        if not (task and self._arguments):
            return task
        command = (*task.spec.command, *map(literal, self._arguments))
        return task.model_copy(update={"spec": task.spec.model_copy(update={"command": command})})

    def submit(self) -> tuple[Client, Submitted]:
        """Reads the file, and submits one job or array directly, and anything more as a workflow."""
        described = self.read()
        print_warnings(described.warnings)
        check_complete(described)
        if not described.nodes:
            raise BadInput(f"{self._path} has no job to run")
        client = _connect(None if described.is_workflow else described.nodes[0].job)
        id = client.reserve_id(self._options.get("namespace")) if described.needs_id else None
        if id:
            described = self.read(id)
        if not described.is_workflow and len(described.nodes) == 1 and (task := described.nodes[0].job):
            return submit_job(task, described.auto_memory, id)
        if described.auto_memory:
            raise BadInput(f"--memory auto is for one job or array, and the jobs of {self._path} differ; give a size")
        # A rescue reads the source again, which would lose the options that override it.
        source = None if self._overriding() and not described.is_workflow else self._source
        submitted = client.submit_described(
            replace(described, name=self._options.get("name") or described.name or self._path.name),
            source,
            id=id,
            namespace=self._options.get("namespace"),
            env=parse_variables(self._options.get("env"), "--env"),
            export=(self._options.get("export") or "all").lower(),
            hold=self._hold,
        )
        print_warnings(submitted.warnings[len(described.warnings) :])  # Those of the file are printed already.
        return client, submitted
