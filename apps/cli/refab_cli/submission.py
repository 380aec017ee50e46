"""From a command or a file, and the options beside it, to what is submitted."""

import os
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

from refab import Client, JobSpec, Terminal, Unreachable
from refab.submission import choose_image, choose_namespace, full_path, make_spec, names_a_file, working_folder
from refab.usage import is_auto
from refab.workflows import check_complete, read_job_file
from refab_cli.job_flags import JobOptions
from refab_cli.output import notice
from refab_common.contracts.requests.scheduler import Submitted
from refab_common.contracts.streams import literal
from refab_common.contracts.workflows import Source, Task
from refab_common.errors import BadInput
from refab_common.validation import checked

if TYPE_CHECKING:
    from refab_jobfiles.described import Described

SHOWN_WARNINGS = 100
_FOR_WORKFLOWS = ("name", "namespace", "env", "export")
_FOR_A_SANDBOX = ("sandbox", "disk", "input", "new_files", "checkpoint", "checkpoint_signal", "checkpoint_exit_code")
_BESIDE_THE_SPEC = ("image", "namespace", "env", "export", "no_rerun", "no_deliver")


def settings_of(words: list[str] | None, option: str) -> dict[str, str]:
    for word in words or ():
        if "=" not in word[1:] or word.startswith("="):
            raise BadInput(f"{option} {word!r} does not set a variable; write NAME=VALUE")
    return dict(word.split("=", 1) for word in words or ())


def describe_job(
    options: JobOptions,
    command: list[str] | None,
    file: Task | None = None,
    hold: bool = False,
    terminal: Terminal | None = None,
) -> Task:
    """The options on top of the file."""
    given = {name: value for name, value in vars(options).items() if name not in _BESIDE_THE_SPEC}
    spec: JobSpec = make_spec(
        file.spec if file else None,
        **given | {"spread": options.spread or None, "memory": None if is_auto(options.memory) else options.memory},
        command=command,
        hold=hold or None,
        deliver=False if options.no_deliver else None,
        rerun=False if options.no_rerun or terminal else None,
        terminal=terminal,
    )
    variables = dict(file.env if file else {})
    if terminal and "TERM" in os.environ:  # It describes the terminal, so `--export none` does not hold it back.
        variables["TERM"] = os.environ["TERM"]
    export = (options.export or (file.export if file else "all")).lower()
    if export not in ("all", "none"):
        raise BadInput(f"--export is all or none, not {export!r}")
    return Task.model_construct(  # A variable may hold bytes that are not UTF-8.
        spec=spec,
        env=variables | settings_of(options.env, "--env"),
        export=cast(Literal["all", "none"], export),
        image=file.image if file and options.image is None else options.image,
        namespace=choose_namespace(file.namespace if file and options.namespace is None else options.namespace),
    )


def warn(warnings: list[str] | tuple[str, ...]) -> None:
    for warning in warnings[:SHOWN_WARNINGS]:
        notice(f"warning: {warning}")
    if len(warnings) > SHOWN_WARNINGS:
        notice(f"warning: and {len(warnings) - SHOWN_WARNINGS} more, which --dry-run lists")


def _connect(task: Task | None) -> Client:
    try:
        return Client()
    except Unreachable:
        if task:
            choose_image(task.spec, task.image)  # A bad file is bad input, whether or not a cluster is running.
        raise


def submit_job(task: Task, auto_memory: bool, id: str | None = None) -> tuple[Client, Submitted]:
    client = _connect(task)
    spec = client.with_suggested_memory(task.spec, tell=notice) if auto_memory else task.spec
    submitted = client.submit_spec(
        spec, image=task.image, namespace=task.namespace, env=task.env, export=task.export, id=id
    )
    warn(submitted.warnings)
    return client, submitted


def _kind(path: Path) -> str | None:
    from refab_common.text_files.source import LARGEST_WORKFLOW, read_source
    from refab_jobfiles.reading import kind_of

    try:
        return kind_of(read_source(path, LARGEST_WORKFLOW))
    except BadInput:
        return None


def _may_be_program(path: Path) -> bool:
    if (kind := _kind(path)) != "submit":
        return kind in (None, "yaml")
    with path.open("rb") as file:  # A shell script's variables look like a submit file's keys.
        return file.read(2) == b"#!"


def starts_with_file(words: list[str], after_dashes: int | None) -> bool:
    """Whether the first word is a job file, and not a program. Only a batch script takes arguments."""
    if after_dashes == len(words):
        return False
    if len(words) == 1 and after_dashes is None:
        return True
    kind = _kind(Path(words[0])) if os.path.isfile(words[0]) else None
    if kind == "sbatch":
        return True
    if after_dashes is not None:
        raise BadInput(f"{words[0]!r} comes before --, but is not an option; give either a file or -- and a command")
    if kind and not (os.access(words[0], os.X_OK) or _may_be_program(Path(words[0]))):
        raise BadInput(f"{words[0]} is a job file, and takes no arguments; set a macro with --var NAME=VALUE")
    return False


class JobFile:
    def __init__(self, words: list[str], options: JobOptions, variables: list[str] | None, hold: bool) -> None:
        path, self._arguments = Path(words[0]), words[1:]
        self._path, self._options, self._hold = path, options, hold
        where = {"path": os.path.abspath(path), "folder": working_folder()}
        self._source = checked(Source, **where, variables=settings_of(variables, "--var"))
        self._for_jobs = [name for name, value in vars(options).items() if value or type(value) is int]
        # As under HTCondor or Slurm, the submitter gets the files that a job makes without naming them.
        kind = _kind(path) if set(self._for_jobs) & set(_FOR_A_SANDBOX) else None
        if kind == "sbatch" and options.new_files is None:
            self._options = replace(options, new_files="all")
        elif kind in ("dag", "submit"):
            self._source.variables.setdefault("should_transfer_files", "YES")
            self._for_jobs = [name for name in self._for_jobs if name != "sandbox"]
            self._options = replace(options, sandbox=None)

    def read(self, id: str | None = None, every_node: bool = False) -> "Described":
        try:
            described = read_job_file(self._source, id, self._options.array, every_node)
        except BadInput as error:
            if self._path.suffix.lower() in (".yaml", ".yml") or not _may_be_program(self._path):
                raise
            raise BadInput(f"{error}\nTo run it as a command: refab submit -- {shlex.quote(str(self._path))}") from None
        if described.is_workflow:
            for name in (name for name in self._for_jobs if name not in _FOR_WORKFLOWS):
                raise BadInput(f"--{name.replace('_', '-')} is for a job, and {self._path} is a workflow; set it there")
            return described
        hold, options = self._hold and len(described.nodes) == 1, self._options
        if described.nodes[1:] and options.image and names_a_file(options.image):
            # These jobs run as a workflow, in which a relative path would start at each job's own folder.
            options = replace(options, image=full_path(options.image))
        tasks = (describe_job(options, None, self._with_arguments(node.job), hold) for node in described.nodes)
        auto = described.auto_memory if self._options.memory is None else is_auto(self._options.memory)
        nodes = [node.model_copy(update={"job": task}) for node, task in zip(described.nodes, tasks, strict=True)]
        return replace(described, nodes=nodes, auto_memory=auto)

    def _with_arguments(self, task: Task | None) -> Task | None:
        if not (task and self._arguments):
            return task
        command = (*task.spec.command, *map(literal, self._arguments))
        return task.model_copy(update={"spec": task.spec.model_copy(update={"command": command})})

    def submit(self, described: "Described") -> tuple[Client, Submitted]:
        options, id = self._options, None
        warn(described.warnings)
        check_complete(described)
        if not described.nodes:
            raise BadInput(f"{self._path} has no job to run")
        client = _connect(None if described.is_workflow else described.nodes[0].job)
        if described.needs_id:
            described = self.read(id := client.reserve_id(options.namespace))
        if not described.is_workflow and len(described.nodes) == 1 and (task := described.nodes[0].job):
            return submit_job(task, described.auto_memory, id)
        if described.auto_memory:
            raise BadInput(f"--memory auto is for one job or array, and the jobs of {self._path} differ; give a size")
        # A rescue could not read the file again without losing the options.
        source = None if self._for_jobs and not described.is_workflow else self._source
        return client, client.submit_described(
            replace(described, name=options.name or described.name or self._path.name),
            source,
            id=id,
            namespace=options.namespace,
            env=settings_of(options.env, "--env"),
            export=(options.export or "all").lower(),
            hold=self._hold,
        )
