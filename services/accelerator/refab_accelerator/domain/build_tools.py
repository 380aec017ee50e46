"""Keeps track of which nodes have the tools for an image build, and in which versions.

An `ImageSource` says how to build one image. Its `spec.require` has the selectors that ask for the tools.
"""

from collections import defaultdict
from dataclasses import dataclass

from refab_common.contracts.base import Notice
from refab_common.contracts.image_builds import ImageSource, NodeDescriptionsRequested
from refab_common.contracts.matching import Selector
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records
from refab_common.errors import BadInput

Versions = dict[str, str]
"""The version of each tool, by its label."""

NodesByVersions = dict[tuple[tuple[str, str], ...], set[str]]
"""The names of nodes, grouped by the items of their `Versions`."""


@dataclass(frozen=True, slots=True)
class NodeSize:
    """The CPUs and memory of a node, which decide whether a build job fits on it."""

    cpus: float
    memory_bytes: int


class RecordNodeLabels(Notice, wire_type="record-node-labels"):
    """The service sends this when it starts, so that the nodes' tools are known before the first image needs them."""

    has_missed_nodes: bool
    """False for a service that has read no event yet, because the events about all the nodes are still to come."""


class BuildTools:
    """The labels of all nodes from `start_recording` on. Workers report each tool as a label with its version."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._labels = Records(core, "node-labels", dict[str, str])
        self._sizes = Records(core, "node-sizes", NodeSize)
        """The sizes of the nodes that take new jobs at present."""
        self._recording = Records(core, "recording-labels", bool)

    def reindex(self) -> None:
        self._cache: dict[tuple[str, ...], NodesByVersions] = {}
        """The results of `_nodes_by_versions`, by the selectors that an image requires."""

    def start_recording(self, has_missed_nodes: bool = True) -> None:
        """The first call asks the inventory to describe the nodes again, if any have been missed."""
        if not self._recording:
            self._recording.put("nodes", True)
            if has_missed_nodes:
                self._core.emit(NodeDescriptionsRequested())

    def describe(self, node: Node) -> None:
        """Records a node's labels and size, if they have changed."""
        if not self._recording:
            return
        if node.state == "stopped":
            self.forget(node.name)
            return
        if self._labels.get(node.name) != node.labels:
            self._labels.put(node.name, node.labels)
            self.reindex()
        size = NodeSize(node.cpus, node.memory_bytes)
        if node.state != "ready" or any(taint.effect != "prefer-no-schedule" for taint in node.taints):
            self._sizes.drop(node.name)
        elif self._sizes.get(node.name) != size:
            self._sizes.put(node.name, size)

    def forget(self, node: str) -> None:
        self._sizes.drop(node)
        if self._labels.drop(node) is not None:
            self.reindex()

    def _nodes_by_versions(self, source: ImageSource) -> NodesByVersions:
        """Groups the nodes that have the image's tools by the versions of those tools."""
        require = source.spec.require
        if require not in self._cache:
            selectors = [Selector.parse(text) for text in require]
            tools = [selector.key for selector in selectors if not selector.relation.startswith("!")]
            groups = self._cache[require] = defaultdict(set)
            for node, labels in sorted(self._labels.items()):
                if all(selector.selects(node, labels) for selector in selectors):
                    groups[tuple((tool, labels[tool]) for tool in tools if tool in labels)].add(node)
        return self._cache[require]

    def versions_for(self, source: ImageSource) -> list[Versions]:
        """Returns each distinct set of tool versions on the nodes that have the image's tools, ordered by node name."""
        return [dict(versions) for versions in self._nodes_by_versions(source)]

    def usable_versions_for(self, source: ImageSource) -> list[Versions]:
        """Like `versions_for`, but only for nodes that take jobs and are large enough, unless there is no such node."""
        cpus, memory = source.spec.cpus, source.spec.memory_bytes
        fitting = {node for node, size in self._sizes.items() if size.cpus >= cpus and size.memory_bytes >= memory}
        usable = [dict(versions) for versions, nodes in self._nodes_by_versions(source).items() if nodes & fitting]
        return usable or self.versions_for(source)

    def advice_for(self, source: ImageSource) -> str:
        """Says what to install, when no node can build the image."""
        missing_on_nodes = [
            [text for text in source.spec.require if not Selector.parse(text).selects(node, labels)]
            for node, labels in sorted(self._labels.items())
        ]
        missing = min(missing_on_nodes, key=len, default=list(source.spec.require))
        packages = [source.packages[text] for text in missing if text in source.packages]
        labels = [text for text in missing if text not in source.packages]
        steps = []
        if packages:
            names = " ".join(dict.fromkeys(packages))
            steps.append(f"install them on a node with `apt install {names}`, and restart its worker")
        if labels:
            wanted = " and ".join(labels)
            steps.append(f"give a node that has them labels that match {wanted} (`refab nodes label NODE LABEL`)")
        return "; ".join(steps) or "start a worker"


def selectors_for(versions: Versions) -> list[str]:
    """Returns selectors that keep a build job on nodes with exactly the versions that its cache key names."""
    selectors = []
    for label, version in versions.items():
        try:
            selector = Selector.parse(f"{label}={version}")
        except BadInput:  # The label has no value, or one that a selector cannot spell.
            continue
        if selector.matches(versions):
            selectors.append(str(selector))
    return selectors
