"""Finds what an operator must put back in service before a job can fit: nodes with taints, and FPGA regions."""

import shlex
from collections.abc import Collection, Iterable
from typing import NamedTuple

from refab_common.contracts.jobs import Shape
from refab_common.contracts.matching import CORDONED, DRAINING, tolerated_for
from refab_common.contracts.policy import Namespace
from refab_common.contracts.resources import Image, Node, Region
from refab_common.placement.instances import jobs_held
from refab_common.tree import NodeInfo, map_regions, regions_of


class _Candidate(NamedTuple):
    """A node that would suit the job if all of it were in service."""

    node: Node
    room: int
    """For how many of the jobs its CPUs, memory and GPUs are enough."""
    taint_commands: list[str]


def commands_to_restore(
    shape: Shape, rooms: Iterable[tuple[Node, int]], images: Collection[Image], namespace: Namespace | None
) -> list[str] | None:
    """Returns the commands after which the nodes, once empty, could hold the job or its whole gang.

    `rooms` has the nodes that suit the job apart from their taints and regions, each with the number of jobs that it
    has room for. The list is empty if no command is needed, and the result is None if no commands would be enough.
    """
    missing = shape.gang or 1
    restorable = []
    for node, room in rooms:
        candidate = _Candidate(node, min(room, shape.gang or 1), _taint_commands(node, shape, namespace))
        now = 0 if candidate.taint_commands else _held(candidate, shape, images, ())
        missing -= now
        if missing <= 0:
            return []
        if (most := _held(candidate, shape, images, _region_commands(node))) > now:
            restorable.append((candidate, now, most))
    commands: list[str] = []
    for candidate, now, most in sorted(restorable, key=lambda entry: len(entry[0].taint_commands)):
        wanted = min(most, now + missing)
        needed = _region_commands(candidate.node)
        for command in reversed(needed):
            others = [other for other in needed if other != command]
            if _held(candidate, shape, images, others) >= wanted:
                needed = others
        commands += candidate.taint_commands + needed
        missing -= wanted - now
        if not missing:
            return commands
    return None


def _taint_commands(node: Node, shape: Shape, namespace: Namespace | None) -> list[str]:
    keys = [
        taint.key
        for taint in node.taints
        if taint.effect != "prefer-no-schedule"
        if tolerated_for(taint, shape.tolerate) != float("inf") or (namespace and not namespace.allows(taint.key))
    ]
    commands = []
    if CORDONED in keys or DRAINING in keys:
        commands.append(shlex.join(["refab", "nodes", "uncordon", node.name]))
    if others := [key for key in keys if key not in (CORDONED, DRAINING)]:
        commands.append(shlex.join(["refab", "nodes", "untaint", node.name, *others]))
    return commands


def _region_command(action: str, node: Node, device: str, index: int) -> str:
    return shlex.join(["refab", "devices", action, f"{node.name}/{device}/{index}"])


def _region_commands(node: Node) -> list[str]:
    commands = []
    for device, region in regions_of(node):
        if region.barred:
            commands.append(_region_command("resume", node, device.name, region.index))
        if region.pinned:
            commands.append(_region_command("unpin", node, device.name, region.index))
    return commands


def _held(candidate: _Candidate, shape: Shape, images: Collection[Image], commands: Collection[str]) -> int:
    """How many of the jobs the empty node could hold after these commands for its regions."""
    if not (shape.functions or shape.wants_whole_region):
        return candidate.room

    def after_commands(device: str, region: Region) -> dict[str, object]:
        is_resumed = _region_command("resume", candidate.node, device, region.index) in commands
        if region.fault or (region.barred and not is_resumed):
            return {"image": None, "pinned": True}  # A blank region that must stay so offers nothing.
        is_unpinned = _region_command("unpin", candidate.node, device, region.index) in commands
        return {"barred": None, "pinned": region.pinned and not is_unpinned}

    node = map_regions(candidate.node, after_commands)
    if shape.wants_whole_region:
        return min(candidate.room, len(NodeInfo(node).whole_regions(shape)))
    return jobs_held(node, shape, candidate.room, images)
