"""Defines `Workflow`, with which a Python program builds a graph of jobs."""

import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from refab.submission import make_environment, make_spec, working_folder
from refab_common.contracts.workflows import Limit, Node, NodeFile, Rules, Task
from refab_common.errors import BadInput
from refab_common.job_options.value_types import Word
from refab_common.validation import checked
from refab_jobfiles.context import ReadContext, SourceLine
from refab_jobfiles.described import Described
from refab_jobfiles.reading import check_node_files

Command = str | Iterable[Word]


class Workflow:
    """A graph of jobs that is built in Python, and submitted with `Client.submit_workflow`.

    Nodes can be added in any order. The graph is checked when it is submitted, and an error names the line of your
    program that added the node.
    """

    def __init__(self, name: str | None = None, *, max_jobs: int | None = None, submit_delay: str | float = 0) -> None:
        rules = checked(Rules, max_jobs=max_jobs, submit_delay=submit_delay)
        self._described = Described(is_workflow=True, name=name, rules=rules)
        self._included: dict[str, Workflow] = {}

    def category(self, name: str, *, max_jobs: int | None = None, submit_delay: str | float = 0) -> str:
        """Limits the nodes that are added with this `category`, and returns its name."""
        self._described.rules.categories[name] = checked(Limit, max_jobs=max_jobs, submit_delay=submit_delay)
        return name

    def add(
        self,
        name: str,
        command: Command | None = None,
        *,
        file: Word | None = None,
        include: "Workflow | None" = None,
        parents: str | Iterable[str] = (),
        pre: Command | None = None,
        post: Command | None = None,
        retries: int = 0,
        priority: int = 0,
        category: str | None = None,
        final: bool = False,
        done: bool = False,
        variables: Mapping[str, str] | None = None,
        folder: Word | None = None,
        env: Mapping[str, str] | None = None,
        export: Literal["all", "none"] = "all",
        image: Word | None = None,
        namespace: str | None = None,
        **options: Any,
    ) -> str:
        """Adds a node, and returns its name for use as a parent. `options` are those of `Client.submit`.

        A node runs a `command`, or a `file` that is read with `variables` when the node starts, or the nodes of
        the workflow in `include`. An `image` that is a path starts at `folder`, and is read when the job becomes ready.

        `pre` and `post` are commands that run on the submit side before and after it. A `final` node starts when
        nothing else can, however the others ended. A node that is `done` counts as succeeded without running.
        """
        if sum(given is not None for given in (command, file, include)) > 1:
            raise BadInput(f"the node {name} may have only one of command, file and include")
        if (command is None and (options or image or namespace)) or (variables and file is None):
            raise BadInput(f"the node {name}: a job's options need a command, and variables need a file")
        fields: dict[str, object] = {"parents": (parents,) if isinstance(parents, str) else tuple(parents)}
        fields |= {"priority": priority, "category": category, "final": final, "done": done}
        env_fields = {"env": dict(env or {}), "export": export}
        for step, words in (("pre", pre), ("post", post)):
            if words is not None:
                fields[step] = checked(Task, spec=make_spec(command=words, folder=folder, local=True), **env_fields)
        # If there is no pre or post step to repeat, a retry is simply another attempt of the same job.
        job_retries = retries if command is not None and pre is None and post is None else 0
        if command is not None:
            spec = make_spec(command=command, folder=folder, retries=job_retries, **options)
            if isinstance(image, os.PathLike):  # Without a slash, it could be taken for a name in the catalogue.
                image = os.path.join(".", os.path.expanduser(image))
            fields["job"] = checked(Task, spec=spec, image=image, namespace=namespace, **env_fields)
        if file is not None:
            where = {"path": os.path.abspath(file), "folder": os.path.abspath(folder or working_folder())}
            fields["file"] = checked(NodeFile, **where, variables=dict(variables or {}))
        if include:
            self._included[name] = include
        self._described.nodes.append(checked(Node, name=name, retries=0 if job_retries else retries, **fields))
        caller = sys._getframe(1)
        self._described.places[name] = SourceLine(Path(caller.f_code.co_filename), caller.f_lineno)
        return name

    def _with_included(self, enclosing: tuple["Workflow", ...] = ()) -> Described:
        if self in enclosing:
            raise BadInput("a workflow includes itself")
        own = self._described
        own.check({})
        whole = Described(list(own.nodes), is_workflow=True, name=own.name, rules=own.rules, places=dict(own.places))
        whole.merge((name, inner._with_included((*enclosing, self))) for name, inner in self._included.items())
        return whole

    def describe(self) -> Described:
        """Returns the checked graph, with included workflows merged in and the nodes' files looked at."""
        if not (whole := self._with_included()).nodes:
            raise BadInput("the workflow has no nodes")
        folder = Path(working_folder())
        check_node_files(whole, ReadContext(folder, folder, make_environment(None, "all")))
        return whole
