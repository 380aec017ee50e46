"""Defines `Described`, which every reader of a job file returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product

from pydantic import ValidationError

from refab_common.contracts.jobs import JobSpec
from refab_common.contracts.jobs.notify import Notify, is_none
from refab_common.contracts.workflows import Node, Rules
from refab_common.submission.graphs import BadGraph, as_group, check_graph
from refab_common.validation import checked, describe_errors
from refab_jobfiles.context import Problems, SourceLine


@dataclass
class Described(Problems):
    """The content of a job file: either a workflow, or independent jobs with one node for each.

    A reader fills it in, together with its warnings. Whoever submits or lists it afterwards only reads it.
    """

    nodes: list[Node] = field(default_factory=list)
    is_workflow: bool = False
    name: str | None = None
    rules: Rules = field(default_factory=Rules)
    notify: Notify = field(default_factory=Notify)
    """What a workflow itself asks for, apart from its jobs."""
    needs_id: bool = False
    """Whether the file uses its job's id, and so must be read again once an id has been reserved."""
    auto_memory: bool = False
    """Whether its one job should ask for the memory that past runs suggest."""
    places: dict[str, SourceLine] = field(default_factory=dict)
    """Where each node is declared."""
    node_files: "dict[str, Described]" = field(default_factory=dict)
    """The present content of each node's file, by the node's name. The file is read again when the node starts."""
    never_notify: bool = False
    """Whether the submitter gave `--notify none`, which also overrides what the workflow's jobs ask for."""

    def with_notify(self, notify: object, notify_via: object) -> "Described":
        """Returns a copy in which these options replace the workflow's own. None changes nothing."""
        given = {"notify": notify, "notify_via": notify_via}
        changes = {name: value for name, value in given.items() if value is not None}
        never_notify = self.never_notify if notify is None else is_none(notify)
        return replace(self, notify=checked(Notify, **dict(self.notify) | changes), never_notify=never_notify)

    def notify_of_whole(self) -> Notify:
        """Joins what the workflow and all its jobs ask for, including the jobs in its nodes' files."""
        if self.never_notify:
            return Notify()
        specs = (node.job.spec for node in self.nodes if node.job)
        return Notify.union([self.notify, *specs, *(file.notify_of_whole() for file in self.node_files.values())])

    def check(self, edge_places: Mapping[tuple[str, str], SourceLine]) -> None:
        """Checks the graph. An error names the line of the edge (parent, child), or else that of the node."""
        try:
            check_graph(self.nodes)
        except BadGraph as error:
            raise edge_places.get((error.parent or "", error.node), self.places[error.node]).error(str(error)) from None

    def merge(self, included: Iterable[tuple[str, "Described"]]) -> None:
        """Adds included workflows. Each comes with the name of the node that stands for it and contains its nodes."""
        categories = dict(self.rules.categories)
        groups = dict(self.rules.groups)
        for group, inner in included:
            nodes, rules = as_group(group, inner.nodes, inner.rules)
            self.nodes += nodes
            self.places |= {f"{group}+{name}": place for name, place in inner.places.items()}
            self.take_warnings(inner)
            self.notify = Notify.union([self.notify, inner.notify])
            groups |= rules.groups
            for name, limit in rules.categories.items():
                categories.setdefault(name, limit)
        self.rules = self.rules.model_copy(update={"categories": categories, "groups": groups})

    def edges(self) -> list[tuple[str, str]]:
        """Returns each (parent, child). An edge of an included workflow is given for its first or last nodes."""
        # A node's `within` names the node that stands for its included workflow, if it comes from one.
        members: dict[str | None, list[Node]] = {}
        for node in self.nodes:
            members.setdefault(node.within, []).append(node)
        parents = {parent for node in self.nodes for parent in node.parents}

        def ends(name: str, last: bool) -> list[str]:
            """The first or last nodes of the workflow that this node includes, or else the node itself."""
            outer = (one for one in members.get(name, ()) if not (one.name in parents if last else one.parents))
            return [end for one in outer for end in ends(one.name, last)] or [name]

        edges: list[tuple[str, str]] = []
        for node in self.nodes:
            for parent in node.parents:
                edges += product(ends(parent, last=True), ends(node.name, last=False))
        return list(dict.fromkeys(edges))


def validated_spec(
    place: SourceLine, fields: Mapping[str, object], places: Mapping[str, SourceLine] | None = None
) -> JobSpec:
    """Makes a spec, in which None stands for the default.

    An error names the field's line in `places`, or else `place`.
    """
    try:
        return JobSpec.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        keys = error.errors()[0]["loc"]
        raise (places or {}).get(str(keys[0]) if keys else "", place).error(describe_errors(error)) from None
