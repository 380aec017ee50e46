"""A workflow built in Python."""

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
from refab_jobfiles.described import Described, ReadContext, SourceLine
from refab_jobfiles.reading import check_node_files

Command = str | Iterable[Word]


class Workflow:
    """Nodes may be added in any order. `Client.submit_workflow` checks the graph, and names the line of a mistake."""

    def __init__(self, name: str | None = None, *, max_jobs: int | None = None, submit_delay: str | float = 0) -> None:
        rules = checked(Rules, max_jobs=max_jobs, submit_delay=submit_delay)
        self._own = Described(is_workflow=True, name=name, rules=rules)
        self._merged: dict[str, Workflow] = {}

    def category(self, name: str, *, max_jobs: int | None = None, submit_delay: str | float = 0) -> str:
        self._own.rules.categories[name] = checked(Limit, max_jobs=max_jobs, submit_delay=submit_delay)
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
        """Returns the name, for use as a parent. `options` are those of `Client.submit`.

        A node has a command; or a job file or workflow that is read when it starts, with `variables`; or includes
        another workflow. An `image` that is a path starts at `folder`, and is read when the job becomes ready.
        """
        if sum(given is not None for given in (command, file, include)) > 1:
            raise BadInput(f"the node {name} may have only one of command, file and include")
        if (command is None and (options or image or namespace)) or (variables and file is None):
            raise BadInput(f"the node {name}: a job's options need a command, and variables need a file")
        fields: dict[str, object] = {"parents": (parents,) if isinstance(parents, str) else tuple(parents)}
        fields |= {"priority": priority, "category": category, "final": final, "done": done}
        beside = {"env": dict(env or {}), "export": export}
        for step, words in (("pre", pre), ("post", post)):
            if words is not None:
                fields[step] = checked(Task, spec=make_spec(command=words, folder=folder, local=True), **beside)
        # Without other steps to repeat, a retry is another attempt of the same job.
        is_plain = command is not None and pre is None and post is None
        if command is not None:
            spec = make_spec(command=command, folder=folder, retries=retries * is_plain, **options)
            if isinstance(image, os.PathLike):  # Without a slash, it could be taken for a name in the catalogue.
                image = os.path.join(".", os.path.expanduser(image))
            fields["job"] = checked(Task, spec=spec, image=image, namespace=namespace, **beside)
        if file is not None:
            where = {"path": os.path.abspath(file), "folder": os.path.abspath(folder or working_folder())}
            fields["file"] = checked(NodeFile, **where, variables=dict(variables or {}))
        if include:
            self._merged[name] = include
        self._own.nodes.append(checked(Node, name=name, retries=retries * (not is_plain), **fields))
        caller = sys._getframe(1)
        self._own.places[name] = SourceLine(Path(caller.f_code.co_filename), caller.f_lineno)
        return name

    def _whole(self, around: tuple["Workflow", ...] = ()) -> Described:
        if self in around:
            raise BadInput("a workflow includes itself")
        own = self._own
        own.check({})
        whole = Described(list(own.nodes), is_workflow=True, name=own.name, rules=own.rules, places=dict(own.places))
        whole.merge((name, inner._whole((*around, self))) for name, inner in self._merged.items())
        return whole

    def describe(self) -> Described:
        if not (whole := self._whole()).nodes:
            raise BadInput("the workflow has no nodes")
        folder = Path(working_folder())
        check_node_files(whole, ReadContext(folder, folder, make_environment(None, "all")))
        return whole
