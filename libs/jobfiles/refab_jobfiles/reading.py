"""Reads any job file, whose kind is told from its content, and checks the files that a workflow's nodes name."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from refab_common.contracts.workflows import Node, NodeFile, Task
from refab_common.escaped_bytes import restore_bytes
from refab_common.text_files.source import LARGEST_WORKFLOW, LARGEST_YAML_WORKFLOW, read_keeping_bytes
from refab_common.text_files.yaml_file import YamlFile
from refab_jobfiles.budget import Budget
from refab_jobfiles.condor.dag import KEYWORDS, keyword_of, read_dag
from refab_jobfiles.condor.submit import read_submit_file
from refab_jobfiles.context import MissingFile, Problems, ReadContext, SourceLine, display_path, errors_at
from refab_jobfiles.described import Described, validated_spec
from refab_jobfiles.sbatch.options import DIRECTIVE, read_options
from refab_jobfiles.sbatch.script import describe_batch_job
from refab_jobfiles.yaml_job import AUTO_IN_A_NODE, JobKeys, make_task
from refab_jobfiles.yaml_workflow import is_workflow, read_workflow, variable_filler

Kind = Literal["yaml", "submit", "dag", "sbatch"]

MOST_CHECKS_PER_FILE = 200
"""A file that many nodes share is checked for this many of them. For the rest, it is checked when they start."""
NODES_PER_CHECK = 10
"""A large file is checked less often: each time, it counts as one more check for every so many nodes in it."""


def kind_of(text: str) -> Kind:
    """Returns the kind of a job file. The first line that only one kind could have decides."""
    if text.startswith("#!") and DIRECTIVE.search(text):
        return "sbatch"
    for match in re.finditer(r"\S.*", text):
        line = match[0]
        if DIRECTIVE.match(line):
            return "sbatch"
        if re.match(r"[+\w.]+\s*@?=|queue(\s*$|\s+[^\s:])|if\s+[^\s:]|(include|use)\s[\w\s]*:", line, re.IGNORECASE):
            return "submit"
        if re.match(r"[\w-]+\s+[^\s:]", line) and keyword_of(line) in KEYWORDS:
            return "dag"
        if re.match(r"(?!include\b)[\w\"'-]+\s*:|---|[{%]", line, re.IGNORECASE):
            break
    return "yaml"


def read_file(path: Path, context: ReadContext) -> Described:
    text = read_keeping_bytes(path, LARGEST_WORKFLOW)
    context = replace(context, file_chain=context.file_chain or (Path(os.path.realpath(path)),))
    if (kind := kind_of(text)) != "yaml":
        return {"submit": read_submit_file, "dag": read_dag, "sbatch": read_batch_script}[kind](path, text, context)
    if is_workflow(file := YamlFile(path, LARGEST_YAML_WORKFLOW)):
        return read_workflow(file, context, read_file)
    keys: Any = file.read(JobKeys, variable_filler({**context.variables, **context.overrides}, context.budget))
    if keys.memory == "auto" and context.node:
        raise file.error(("memory",), AUTO_IN_A_NODE)
    node = Node(name="0", job=make_task(file, keys, context.folder))
    return Described([node], auto_memory=keys.memory == "auto", places={"0": SourceLine(path, 1)})


def read_batch_script(path: Path, text: str, context: ReadContext) -> Described:
    first_line = SourceLine(path, 1)
    described = Described(places={"0": first_line})
    job = describe_batch_job(path, text, read_options(path, text, described), context, described)
    task = Task(spec=validated_spec(first_line, job.fields, job.places), env=job.env, export=job.export)
    described.nodes = [Node(name="0", job=task)]
    return described


def read_node_file(file: NodeFile, context: ReadContext) -> Described:
    """Reads the file of a workflow's node, with the node's folder and variables and a budget of its own."""
    path = display_path(Path(restore_bytes(file.path)))
    context = replace(context, folder=Path(restore_bytes(file.folder)))
    context = replace(context, variables=_restored(file.variables), overrides=_restored(file.overrides))
    context = replace(context, budget=Budget(), budget_depth=max(0, len(context.file_chain) - 1))
    if file.text is not None:
        described = read_submit_file(path, "\n" * (file.line - 1) + restore_bytes(file.text), context)
    elif (
        file.is_workflow
        and kind_of(text := read_keeping_bytes(path, LARGEST_WORKFLOW)) == "yaml"
        and not _has_lines(text)
    ):
        described = Described(is_workflow=True)
    else:
        described = read_file(path, context)
    if not described.is_workflow:  # Without a name of their own, its jobs are listed under the node's.
        described.nodes = [node.model_copy(update={"job": _unnamed(node.job)}) for node in described.nodes if node.job]
    return described


def _restored(variables: dict[str, str]) -> dict[str, str]:
    return {name: restore_bytes(value) for name, value in variables.items()}


def _has_lines(text: str) -> bool:
    return bool(re.search(r"^[^\S\n]*[^#\s]", text, re.MULTILINE))


def _unnamed(task: Task) -> Task:
    return task.model_copy(update={"spec": task.spec.model_copy(update={"name": None})}) if task.spec.name else task


def read_with_node_files(path: Path, context: ReadContext) -> Described:
    """Reads a file that is about to be submitted. For a workflow, it also checks the nodes' files."""
    if (described := read_file(path, context)).is_workflow:
        check_node_files(described, replace(context, file_chain=(Path(os.path.realpath(path)),)))
    return described


def check_node_files(described: Described, context: ReadContext, has_earlier_step: bool = False) -> None:
    """Reads the files that the nodes name, so that mistakes are found before anything runs.

    A missing file draws only a warning if an earlier step could still write it, unless it describes a job.
    `has_earlier_step` says that this holds for the whole workflow, because it is itself a later node of another.
    """
    # This is kept by node, because a node of an included workflow (named by `within`) inherits the answer.
    starts_later: dict[str | None, bool] = {None: has_earlier_step}
    for node in described.nodes:
        has_earlier_step = starts_later[node.within] or bool(node.parents or node.pre or node.final)
        starts_later[node.name] = has_earlier_step
        if node.done:
            continue
        if node.file and not context.every_node:
            context.times_read[node.file.path, node.file.line] += 1
            if context.times_read[node.file.path, node.file.line] > MOST_CHECKS_PER_FILE:
                continue
        place = described.places[node.name]
        problems = Problems()
        if node.job:
            if node.job.spec.after and (described.is_workflow or context.node):
                raise place.error("a job in a workflow waits for its parents, and can have no other dependency")
            _expect_job_files(node.job, place, problems)
        if node.file:
            if inner := _check_node_file(node.name, node.file, place, context, problems, has_earlier_step):
                described.node_files[node.name] = inner
            elif not (node.pre or node.file.is_workflow or os.path.exists(restore_bytes(node.file.path))):
                has_earlier_step = False  # Only the node's own pre step is expected to write a job's description.
        for message in list(problems.missing):
            if has_earlier_step and message.endswith("does not exist"):
                problems.warn(None, f"{message} yet; an earlier step has to write it")
                del problems.missing[message]
        if described.is_workflow or not described.missing:
            described.take_warnings(problems)


def _expect_job_files(task: Task, place: SourceLine, problems: Problems) -> None:
    """Notes the job's missing inputs and image file. Only a *fixed* path, one without placeholders, can be checked."""
    for one in task.spec.all_inputs:
        if one.is_fixed and not one.optional:
            problems.expect(place, "input", Path(task.spec.folder, os.path.expanduser(one.source.format())))
    if task.image and "/" in task.image:
        problems.expect(place, "image", Path(task.spec.folder, os.path.expanduser(task.image)))


def _check_node_file(
    name: str, file: NodeFile, place: SourceLine, context: ReadContext, problems: Problems, has_earlier_step: bool
) -> Described | None:
    """Returns the content of a node's file, or None if it or a file that it includes is missing."""
    problems.expect(place, "file", path := Path(restore_bytes(file.path)))
    if problems.missing:
        return None
    chain = context.file_chain if file.text else context.entering(display_path(path), place)
    context = replace(context, node={"REFAB_WORKFLOW_NODE": name}, id=None, array=None, file_chain=chain)
    try:
        inner = read_node_file(file, context)
    except MissingFile as error:
        problems.missing[str(error)] = None
        return None
    context.times_read[file.path, file.line] += len(inner.nodes) // NODES_PER_CHECK
    if context.every_node and inner.is_workflow:
        with errors_at(place):
            context.budget.add_inclusion(is_inner=len(chain) > 2)
            context.budget.add_nodes(len(inner.nodes))
    check_node_files(inner, context, has_earlier_step)
    problems.take_warnings(inner)
    return inner
