"""The labels and taints that operators set on a node, which take precedence over what its worker reports."""

from dataclasses import dataclass, field
from typing import TypeVar

from refab_common.contracts.matching import CORDONED, DRAINING, UNREACHABLE, Selector, Taint
from refab_common.contracts.requests.inventory import ChangeNode
from refab_common.contracts.resources import Node
from refab_common.core import Core, Records
from refab_common.errors import BadInput, NotFound, Refused

MOST_OVERRIDES = 256
LONGEST_LABEL = 256
"""Together with `MOST_OVERRIDES`, this keeps a node's description within one message on the bus."""

Value = TypeVar("Value")


@dataclass(slots=True)
class Override:
    """The operators' changes to one node, and the keys that its worker last reported.

    A value of None in `labels` or `taints` removes what the worker reports under that key.
    """

    reported_labels: list[str]
    reported_taints: list[str]
    labels: dict[str, str | None] = field(default_factory=dict)
    taints: dict[str, Taint | None] = field(default_factory=dict)

    def drop_needless_removals(self) -> None:
        """Forgets the removal of a key that the worker does not report, which would hide that key if it came later."""
        self.labels = {k: v for k, v in self.labels.items() if v is not None or k in self.reported_labels}
        self.taints = {k: v for k, v in self.taints.items() if v is not None or k in self.reported_taints}


class Overrides:
    """The store of each node's `Override`, which it applies to the node's description. Only `InventoryCore` uses it."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._overrides = Records(core, "overrides", Override)

    def apply_to_report(self, node: Node) -> Node:
        """The node that a worker has reported, with the operators' changes applied."""
        if not (override := self._overrides.get(node.name)):
            return node
        override.reported_labels = list(node.labels)
        override.reported_taints = [taint.key for taint in node.taints]
        self._overrides.put(node.name, override).drop_needless_removals()
        return _overridden(node, override)

    def change(self, node: Node, command: ChangeNode) -> Node:
        _check(node, command)
        override = self._overrides.get(node.name) or Override(list(node.labels), [taint.key for taint in node.taints])
        labels = override.labels | command.labels
        taints = override.taints | dict.fromkeys(command.untaint) | {taint.key: taint for taint in command.taint}
        if len(labels) + len(taints) > MOST_OVERRIDES:
            raise Refused(f"operators can give a node {MOST_OVERRIDES} labels and taints; remove some")
        override.labels, override.taints = labels, taints
        changed = _overridden(node, override)
        self._overrides.put(node.name, override).drop_needless_removals()
        return changed

    def forget(self, node: str) -> None:
        self._overrides.drop(node)

    def with_taint_times(self, node: Node, before: Node | None) -> Node:
        """The node with the taint `unreachable` added or removed to match its state, and each taint's start time."""
        if not node.taints and node.state != "unreachable":
            return node
        taints = {taint.key: taint for taint in node.taints if taint.key != UNREACHABLE}
        if node.state == "unreachable":
            taints[UNREACHABLE] = Taint(key=UNREACHABLE, effect="no-execute")
        # A taint that the node already had, with the same delay before evictions (`after`), keeps its start time.
        known = {(str(taint), taint.after): taint for taint in before.taints} if before else {}
        now = {"since": self._core.now}
        with_times = (known.get((str(taint), taint.after)) or taint.model_copy(update=now) for taint in taints.values())
        return node.model_copy(update={"taints": tuple(sorted(with_times, key=lambda taint: taint.key))})


def _overridden(node: Node, override: Override) -> Node:
    taints = _merged({taint.key: taint for taint in node.taints}, override.taints)
    return node.model_copy(update={"labels": _merged(node.labels, override.labels), "taints": tuple(taints.values())})


def _merged(reported: dict[str, Value], changes: dict[str, Value | None]) -> dict[str, Value]:
    return {key: value for key, value in {**reported, **changes}.items() if value is not None}


def _check(node: Node, command: ChangeNode) -> None:
    """Refuses a change that is not valid for this node."""
    added = [taint.key for taint in command.taint]
    present = [taint.key for taint in node.taints]
    if UNREACHABLE in (*added, *command.untaint):
        raise Refused(f"the taint {UNREACHABLE} is Refab's own, and lasts for as long as a node's worker is silent")
    if twice := next((key for key in added if added.count(key) > 1 or key in command.untaint), None):
        raise BadInput(f"the taint {twice} is named twice; a node has one taint of each key")
    # `refab nodes uncordon` removes both of these taints, so it is enough that the node has one of them.
    optional = {CORDONED, DRAINING} if {CORDONED, DRAINING}.intersection(present, command.untaint) else set()
    if unknown := next((key for key in command.untaint if key not in present and key not in optional), None):
        raise NotFound(f"{node.name} has no taint {unknown}; its taints are: {', '.join(present) or 'none'}")
    for key, value in command.labels.items():
        if value is None and key not in node.labels:
            raise NotFound(f"{node.name} has no label {key}; `refab nodes` shows its labels")
        if value is not None and not _is_selectable(key, value):
            raise BadInput(
                f"no selector could ask for the label {key!r} = {value!r}; a key has letters, digits and _ . / + -, "
                f"and a value has up to {LONGEST_LABEL} characters, without , or ="
            )


def _is_selectable(key: str, value: str) -> bool:
    try:
        selector = Selector.parse(f"{key}={value}" if value else key)
    except BadInput:
        return False
    return len(value) <= LONGEST_LABEL and selector.key == key and selector.matches({key: value})
