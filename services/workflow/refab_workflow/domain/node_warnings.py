"""Turns what the admission webhook and the scheduler have said about nodes' jobs into the workflow's warnings."""

import json
from collections.abc import Iterable

from refab_common.contracts.workflows import Link, Node

MOST_NOTES = 15


def with_job_warning(warnings: list[str], node: str, text: str) -> list[str]:
    """Adds a warning about a node's job. One that several nodes get is listed once, under the first of them."""
    own = f"the node {node}: {text}"
    for position, known in enumerate(warnings):
        if known == own or known.endswith(f" and others: {text}"):
            return warnings
        if known.endswith(f": {text}"):
            shared = known.removesuffix(f": {text}") + f" and others: {text}"
            return [*warnings[:position], shared, *warnings[position + 1 :]]
    return [*warnings, own]


def warnings_of_nodes(nodes: Iterable[Node]) -> list[str]:
    return _warnings(
        (node.name, note) for node in nodes for task in node.tasks().values() for note in task.spec.admission_notes
    )


def warnings_of_links(links: Iterable[Link]) -> list[str]:
    """It reads plain JSON, and only that of the nodes with notes, because a workflow can have very many."""
    notes: list[tuple[str, str]] = []
    for link in links:
        if "admission_notes" in link.work:
            work = json.loads(link.work)
            specs = [work[step]["spec"] for step in ("pre", "job", "post") if work.get(step)]
            notes += [(link.name, note) for spec in specs for note in spec.get("admission_notes") or ()]
    return _warnings(notes)


def _warnings(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Takes pairs of a node's name and a note. A note that several nodes have is given once."""
    names_by_note: dict[str, list[str]] = {}
    for name, note in dict.fromkeys(notes):
        names_by_note.setdefault(note, []).append(name)
    warnings = [
        f"the node {first} and {len(others)} more: {note}" if others else f"the node {first}: {note}"
        for note, (first, *others) in names_by_note.items()
    ]
    if len(warnings) > MOST_NOTES:
        warnings[MOST_NOTES:] = ["the site's admission webhook has notes on further nodes; see `refab show JOB`"]
    return warnings
