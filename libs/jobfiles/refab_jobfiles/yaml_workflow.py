"""Reads a YAML workflow, whose nodes have the keys of a YAML job and some of their own."""

import os
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError, create_model

from refab_common.contracts.base import Text, UserModel
from refab_common.contracts.jobs.notify import Notify
from refab_common.contracts.workflows import Limit, Node, NodeFile, Rules, Task
from refab_common.submission.job_option_table import options_in
from refab_common.system.unix_users import expand_home
from refab_common.text_files.yaml_file import YamlFile
from refab_common.validation import describe_errors
from refab_jobfiles.budget import STEP_BYTES, Budget, check_value
from refab_jobfiles.context import MissingFile, ReadContext, SourceLine, display_path, errors_at
from refab_jobfiles.described import Described, validated_spec
from refab_jobfiles.yaml_job import AUTO_IN_A_NODE, JobKeys, command_words, make_task

_Words = Annotated[list[str], BeforeValidator(command_words), Field(min_length=1)]
_Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


FileReader = Callable[[Path, ReadContext], Described]


class _WorkflowKeys(Notify, Limit):
    """The keys at the top of the file."""

    name: Text | None = Field(default=None, max_length=256)
    variables: dict[Text, Text] = Field(default_factory=dict)
    categories: dict[str, Any] = Field(default_factory=dict)
    nodes: dict[str, Any]


class _OwnKeys(UserModel):
    """The keys that a node has besides the job options. `retries` and `priority` apply to the node as a whole."""

    command: _Words | None = None
    file: Text | None = None
    include: Text | None = None
    parents: _Names = Field(default_factory=list)
    variables: dict[Text, Text] = Field(default_factory=dict)
    pre: _Words | None = None
    post: _Words | None = None
    retries: int = Field(default=0, ge=0, le=1000)
    priority: int = 0
    category: Text | None = None
    final: bool = False
    """A final node runs after all the others, even if they have failed."""
    done: bool = False
    """A node that is marked done is skipped, and counts as succeeded."""


_JOB_KEYS: dict[str, Any] = {
    option.keyword: (JobKeys.model_fields[option.keyword].annotation, JobKeys.model_fields[option.keyword])
    for option in options_in("node")
    if option.keyword not in _OwnKeys.model_fields
}
NodeKeys = create_model("NodeKeys", __base__=_OwnKeys, **_JOB_KEYS)


def is_workflow(file: YamlFile) -> bool:
    return "nodes" in file.keys()  # noqa: SIM118


def variable_filler(variables: Mapping[str, str], budget: Budget) -> Callable[[str], str]:
    """Returns a function that fills in each `${NAME}` that is one of the variables, and leaves others to the shell."""

    def fill(text: str) -> str:
        if "${" not in text:
            return text
        parts = re.split(r"\$\{(\w+)\}", text)
        parts[1::2] = [variables.get(name, f"${{{name}}}") for name in parts[1::2]]
        check_value(length := sum(map(len, parts)))
        budget.add_text(length)
        return "".join(parts)

    return fill


def read_workflow(file: YamlFile, context: ReadContext, read_file: FileReader) -> Described:
    """`read_file` reads the workflows that this one includes, which may be of any kind."""
    variables = {**file.plain("variables"), **context.variables, **context.overrides}
    budget = context.budget
    fill = variable_filler(variables, budget)
    workflow_keys = file.read(_WorkflowKeys, fill, shallow=("nodes", "categories"))
    categories = {name: part.read(Limit, fill) for name, part in file.parts("categories")}
    rules = Rules(max_jobs=workflow_keys.max_jobs, submit_delay=workflow_keys.submit_delay, categories=categories)
    described = Described(is_workflow=True, name=workflow_keys.name, rules=rules, notify=Notify.union([workflow_keys]))
    merged = {}
    edges: dict[tuple[str, str], SourceLine] = {}
    for name, part in file.parts("nodes"):
        place = described.places[name] = SourceLine(file.path, part.line(()))
        if "after" in part.keys():  # noqa: SIM118
            raise part.error(("after",), "is not for a node, which waits for the whole of each of its `parents`")
        with errors_at(place):
            node_variables = ChainMap({key: fill(value) for key, value in part.plain("variables").items()}, variables)
            keys = part.read(NodeKeys, variable_filler(node_variables, budget))
            budget.add_nodes(1)
            budget.add_edges(len(keys.parents))
            if keys.file or keys.include:  # Such a node stores its own copy of the variables.
                budget.add_text(sum(STEP_BYTES + len(value) for value in node_variables.values()))
        for index, parent in enumerate(keys.parents):
            edges[parent, name] = SourceLine(file.path, part.line(("parents", index)))
        if keys.category and keys.category not in categories:
            described.warn(place, f"the category {keys.category} is not among the categories, so it has no limit")
        node_context = replace(context, variables=node_variables)
        described.nodes.append(_node(name, keys, part, node_context))
        if keys.include:
            merged[name] = _included(SourceLine(file.path, part.line(("include",))), keys, node_context, read_file)
    described.check(edges)
    described.merge(merged.items())
    return described


def _folder(keys: Any, context: ReadContext) -> Path:
    return Path(os.path.normpath(context.folder / expand_home(keys.folder)))


def _node(name: str, keys: Any, part: YamlFile, context: ReadContext) -> Node:
    """Makes a node from its `keys`. `part` is the node's section of the file, which gives errors their lines."""
    place = SourceLine(part.path, part.line(()))
    folder = str(_folder(keys, context))
    for key in {"command", "file", "include"} & set(part.keys()):
        if not getattr(keys, key):
            raise part.error((key,), "is empty; fill it in, or remove it for a node that only joins its parents")
    if sum(map(bool, (keys.command, keys.file, keys.include))) > 1:
        raise place.error(f"the node {name} may have only one of command, file and include")
    fields = keys.model_dump(include={"parents", "retries", "priority", "category", "final", "done"}) | {"name": name}
    for step, command in (("pre", keys.pre), ("post", keys.post)):
        if command:
            spec = validated_spec(place, {"command": command, "folder": folder, "local": True})
            fields[step] = Task(spec=spec, env=keys.env, export=keys.export)
    if keys.memory == "auto":
        raise part.error(("memory",), AUTO_IN_A_NODE)
    if keys.command:
        # If there is no pre or post step to repeat, a retry is simply another attempt of the same job.
        retries = 0 if keys.pre or keys.post else fields.pop("retries")
        fields["job"] = make_task(part, keys.model_copy(update={"retries": retries, "priority": 0}), context.folder)
    elif stray := [key for key in _JOB_KEYS if key in keys.model_fields_set and key != "folder"]:
        raise part.error((stray[0],), "is for a node with a command; put it in the node's file")
    if keys.file:
        path = os.path.abspath(part.path.parent / keys.file)
        fields["file"] = NodeFile(path=path, folder=folder, variables=dict(context.variables))
    try:
        return Node.model_validate(fields)
    except ValidationError as error:
        raise place.error(describe_errors(error)) from None


def _included(place: SourceLine, keys: Any, context: ReadContext, read_file: FileReader) -> Described:
    if not os.path.isfile(path := display_path(place.path.parent / keys.include)):
        raise MissingFile(f"{place}: the file {path} does not exist")
    inner = read_file(path, replace(context, folder=_folder(keys, context), file_chain=context.including(path, place)))
    if not inner.is_workflow:
        raise place.error(f"{path} is not a workflow; give a job's file with `file`")
    return inner
