"""Any job file, told apart by its content, and a look at the files that a workflow's nodes will read."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from refab_common.contracts.workflows import Node, NodeFile, Task
from refab_common.text_files.source import LARGEST_WORKFLOW, LARGEST_YAML_WORKFLOW, read_source
from refab_common.text_files.yaml_file import YamlFile
from refab_jobfiles.budget import Budget
from refab_jobfiles.condor.dag import KEYWORDS, keyword_of, read_dag
from refab_jobfiles.condor.submit import read_submit_file
from refab_jobfiles.described import Described, MissingFile, ReadContext, SourceLine, display_path, errors_at
from refab_jobfiles.sbatch.options import DIRECTIVE
from refab_jobfiles.sbatch.script import read_batch_script
from refab_jobfiles.yaml_job import AUTO_IN_A_NODE, JobKeys, make_task
from refab_jobfiles.yaml_workflow import is_workflow, read_workflow, variable_filler

Kind = Literal["yaml", "submit", "dag", "sbatch"]
Readings = Counter[tuple[str, int]]

READINGS_PER_FILE = 200
"""Of nodes that share a file. The others differ only by variables, and are checked as they start."""
NODES_PER_READING = 10
"""A larger file counts as several readings."""


def kind_of(text: str) -> Kind:
    """The first line that only one kind of file could have decides."""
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
    text = read_source(path, LARGEST_WORKFLOW)
    context = replace(context, reading=context.reading or (Path(os.path.realpath(path)),))
    if (kind := kind_of(text)) != "yaml":
        return {"submit": read_submit_file, "dag": read_dag, "sbatch": read_batch_script}[kind](path, text, context)
    if is_workflow(file := YamlFile(path, LARGEST_YAML_WORKFLOW)):
        return read_workflow(file, context)
    keys: Any = file.read(JobKeys, variable_filler({**context.variables, **context.overrides}, context.budget))
    if keys.memory == "auto" and context.node:
        raise file.error(("memory",), AUTO_IN_A_NODE)
    node = Node(name="0", job=make_task(file, keys, context.folder))
    return Described([node], auto_memory=keys.memory == "auto", places={"0": SourceLine(path, 1)})


def read_node_file(file: NodeFile, context: ReadContext) -> Described:
    path = display_path(Path(file.path))
    context = replace(context, folder=Path(file.folder), variables=file.variables, overrides=file.overrides)
    context = replace(context, budget=Budget(), outermost=max(0, len(context.reading) - 1))
    if file.text is not None:
        described = read_submit_file(path, "\n" * (file.line - 1) + file.text, context)
    elif file.is_workflow and kind_of(text := read_source(path, LARGEST_WORKFLOW)) == "yaml" and not _has_lines(text):
        described = Described(is_workflow=True)
    else:
        described = read_file(path, context)
    if not described.is_workflow:  # Lists are to show the node's name.
        described.nodes = [node.model_copy(update={"job": _unnamed(node.job)}) for node in described.nodes if node.job]
    return described


def _has_lines(text: str) -> bool:
    return bool(re.search(r"^[^\S\n]*[^#\s]", text, re.MULTILINE))


def _unnamed(task: Task) -> Task:
    return task.model_copy(update={"spec": task.spec.model_copy(update={"name": None})}) if task.spec.name else task


def read_with_node_files(path: Path, context: ReadContext) -> Described:
    if (described := read_file(path, context)).is_workflow:
        check_node_files(described, replace(context, reading=(Path(os.path.realpath(path)),)))
    return described


def check_node_files(
    described: Described, context: ReadContext, follows: bool = False, readings: Readings | None = None
) -> None:
    """Read the nodes' files, so that what is amiss is known before anything runs.

    A file that an earlier step could still write draws only a warning, unless it is a job's description.
    """
    later: dict[str | None, bool] = {None: follows}
    readings = Counter() if readings is None else readings
    for node in described.nodes:
        is_later = later[node.name] = later[node.within] or bool(node.parents or node.pre or node.final)
        if node.file and not (node.done or context.every_node):
            readings[file := (node.file.path, node.file.line)] += 1
            if readings[file] > READINGS_PER_FILE:
                continue
        place, found, inner = described.places[node.name], Described(), None
        if node.job and not node.done:
            spec = node.job.spec
            if spec.after and (described.is_workflow or context.node):
                raise place.error("a job in a workflow waits for its parents, and can have no other dependency")
            for one in (one for one in spec.all_inputs if one.is_fixed and not one.optional):
                found.expect(place, "input", Path(spec.folder, os.path.expanduser(one.source.format())))
            if node.job.image and "/" in node.job.image:
                found.expect(place, "image", Path(spec.folder, os.path.expanduser(node.job.image)))
        if node.file and not node.done:
            inner = _read_ahead(node, node.file, place, context, found, is_later, readings)
            is_later &= bool(inner or node.pre or node.file.is_workflow or os.path.exists(node.file.path))
        for message in list(found.missing) if is_later else ():
            if message.endswith("does not exist"):
                found.warn(None, f"{message} yet; an earlier step has to write it")
                del found.missing[message]
        if described.is_workflow or not described.missing:
            described.take_warnings(found)
        if inner:
            described.node_files[node.name] = inner


def _read_ahead(
    node: Node,
    file: NodeFile,
    place: SourceLine,
    context: ReadContext,
    found: Described,
    is_later: bool,
    readings: Readings,
) -> Described | None:
    found.expect(place, "file", path := Path(file.path))
    if found.missing:
        return None
    reading = context.reading if file.text else context.entering(display_path(path), place)
    context = replace(context, node={"REFAB_WORKFLOW_NODE": node.name}, id=None, array=None, reading=reading)
    try:
        inner = read_node_file(file, context)
    except MissingFile as error:
        found.missing[str(error)] = None
        return None
    readings[file.path, file.line] += len(inner.nodes) // NODES_PER_READING
    if context.every_node and inner.is_workflow:
        with errors_at(place):
            context.budget.add_inclusion(is_inner=len(reading) > 2)
            context.budget.add_nodes(len(inner.nodes))
    check_node_files(inner, context, is_later, readings)
    found.take_warnings(inner)
    return inner
