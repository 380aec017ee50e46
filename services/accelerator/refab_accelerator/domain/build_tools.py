"""Keeps track of which nodes have the tools for an image build, and in which versions."""

from collections.abc import Mapping
from dataclasses import dataclass

from refab_common.contracts.image_builds import ImageSource
from refab_common.contracts.matching import Selector
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records
from refab_common.errors import BadInput

Versions = dict[str, str]
"""The version of each tool, by its label."""


@dataclass(frozen=True, slots=True)
class NodeSize:
    """The CPUs and memory of a node, which decide whether a build job fits on it."""

    cpus: float
    memory_bytes: int


class BuildTools:
    """The labels of all nodes. Workers report each tool as a label whose value is its version.

    Nodes are recorded only once `is_recording` is set, so a cluster without image sources pays nothing for this.
    """

    def __init__(self, core: Core) -> None:
        self._labels = Records(core, "node-labels", dict[str, str])
        self._sizes = Records(core, "node-sizes", NodeSize)
        """The sizes of the nodes that take new jobs at present."""
        self._recording = Records(core, "recording-labels", bool)

    def reindex(self) -> None:
        self._versions_by_selectors: dict[tuple[str, ...], list[Versions]] = {}

    @property
    def is_recording(self) -> bool:
        return bool(self._recording)

    def start_recording(self) -> None:
        self._recording.put("nodes", True)

    def describe(self, node: Node) -> None:
        """Records a node's labels and size, if they have changed."""
        if not self.is_recording:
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

    def versions_for(self, source: ImageSource) -> list[Versions]:
        """Returns each distinct set of tool versions on the nodes that have the image's tools, ordered by node name."""
        require = source.spec.require
        if require not in self._versions_by_selectors:
            selectors = [Selector.parse(text) for text in require]
            found: list[Versions] = []
            for node, labels in sorted(self._labels.items()):
                if all(selector.selects(node, labels) for selector in selectors):
                    versions = _versions(selectors, labels)
                    if versions not in found:
                        found.append(versions)
            self._versions_by_selectors[require] = found
        return self._versions_by_selectors[require]

    def usable_versions_for(self, source: ImageSource) -> list[Versions]:
        """Like `versions_for`, but only for nodes that take jobs and are large enough, unless there is no such node."""
        spec = source.spec
        selectors = [Selector.parse(text) for text in spec.require]
        usable = [
            _versions(selectors, self._labels[node])
            for node, size in self._sizes.items()
            if size.cpus >= spec.cpus
            and size.memory_bytes >= spec.memory_bytes
            and all(selector.selects(node, self._labels[node]) for selector in selectors)
        ]
        available = self.versions_for(source)
        return [versions for versions in available if versions in usable] or available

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
            steps.append(f"give a node that has them labels that match {' and '.join(labels)} (`refab nodes label`)")
        return "; ".join(steps) or "start a worker"


def _versions(selectors: list[Selector], labels: Mapping[str, str]) -> Versions:
    return {one.key: labels[one.key] for one in selectors if one.key in labels and not one.relation.startswith("!")}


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
