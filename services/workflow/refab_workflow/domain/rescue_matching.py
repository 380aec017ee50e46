"""Matches the nodes of a corrected graph with those of the old one, so that what has succeeded is not run again.

A *vertex* is a node of the old graph, and a *link* describes a node. A job's `item` is a digest of its entry in a
submit file's queue statement, or else of its command. `known_by` says what identifies the job: its name, its item or
both.
"""

from collections import deque

from refab_common.contracts.workflows import Link
from refab_common.errors import Refused
from refab_workflow.domain.graph import Vertex


def kept_numbers(before: list[Vertex], links: list[Link]) -> dict[str, int]:
    """The number of the old vertex that each node of the new graph continues, by the node's new name.

    Nodes normally match by name. The jobs of an HTCondor submit file are named by position, though, so a job that has
    succeeded follows its item if that has moved. If the file ties jobs to positions, such a move is refused.
    """
    numbers = {vertex.link.name: vertex.number for vertex in before}
    if not (done := [vertex for vertex in before if vertex.link.item and vertex.has_succeeded]):
        return numbers
    items = {link.name: link.item for link in links}
    displaced = [vertex for vertex in done if items.get(vertex.link.name) != vertex.link.item]
    for vertex in done:
        if items.get(vertex.link.name) == vertex.link.item:
            del items[vertex.link.name]
    free: dict[str, deque[str]] = {}
    for name, item in items.items():
        free.setdefault(item, deque()).append(name)
    moved = {}
    for vertex in displaced:
        old = vertex.link
        places = free.get(vertex.link.item)
        if old.known_by == "item":
            del numbers[old.name]
            if places:
                moved[places.popleft()] = vertex.number
        elif places or (old.name in items if old.known_by == "both" else len(links) != len(before)):
            raise Refused(
                f"the node {vertex.name} has succeeded, and is no longer job {old.name} of its submit file, where "
                "$(Process) or several queue statements tie jobs to their places; put it back, or submit anew"
            )
    return numbers | moved
