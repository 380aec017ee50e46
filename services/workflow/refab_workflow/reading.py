"""Reads the file that a workflow's node names, and builds the notices that tell the core what the file held."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from refab_common.contracts.workflows import AddNodes, Node
from refab_common.errors import BadInput
from refab_common.escaped_bytes import restore_bytes
from refab_common.submission.graphs import in_parts
from refab_common.system.unix_users import NoUnixUser, acting_as, acting_as_stranger, choose_user, own_name
from refab_jobfiles.context import ReadContext
from refab_jobfiles.described import Described
from refab_jobfiles.reading import read_node_file
from refab_workflow.domain.core import NodeFileRead, NodesRead
from refab_workflow.domain.node_warnings import warnings_of_nodes
from refab_workflow.domain.runner import ReadNodeFile

LONGEST_MESSAGE = 500


def read_as_owner(effect: ReadNodeFile, environment: Mapping[str, str], id: str | None, allow_root: bool) -> Described:
    """Reads the file with the permissions of the workflow's owner, and not those of this service."""
    unix_user = effect.workflow.unix_user
    try:
        user = choose_user(unix_user, allow_root)
        # A service that is not root cannot change its user, so for others it refuses its own private files instead.
        with acting_as_stranger() if os.getuid() and unix_user != own_name() else acting_as(user):
            return read(effect, environment, id)
    except NoUnixUser as error:
        raise BadInput(f"the workflow service did not read {effect.file.path}: {error}") from None
    except PermissionError as error:
        raise BadInput(f"{error.filename}: cannot be read ({error.strerror}); check its permissions") from None


def read(effect: ReadNodeFile, environment: Mapping[str, str], id: str | None) -> Described:
    if not os.path.isfile(restore_bytes(effect.file.path)):  # Reading a pipe would never end.
        raise BadInput(f"the workflow service sees no file {effect.file.path}")
    root = effect.workflow.source.folder if effect.workflow.source else effect.file.folder
    folder = Path(restore_bytes(effect.file.folder))
    context = ReadContext(folder, Path(restore_bytes(root)), environment, node=effect.variables, id=id)
    described = read_node_file(effect.file, context)
    if described.missing and not described.is_workflow:
        raise BadInput(next(iter(described.missing)))
    return described


def notices(
    effect: ReadNodeFile, described: Described, nodes: list[Node], draft: str, id: str | None
) -> Iterator[NodesRead | NodeFileRead]:
    """The notices for a file that was read. `nodes` are its nodes after the gateway has prepared them."""
    warnings = tuple(warning[:LONGEST_MESSAGE] for warning in (*warnings_of_nodes(nodes), *described.warnings)[:20])
    done = NodeFileRead(workflow=effect.workflow.id, ticket=effect.ticket, warnings=warnings)
    if not described.is_workflow and len(nodes) == 1 and not effect.is_partly_done:
        yield done.model_copy(update={"task": nodes[0].job, "id": id})
        return
    # A link is a node in its stored form. The graph is sent in parts, which are collected under the name `draft`.
    for at, links in enumerate(in_parts(nodes)):
        yield NodesRead(part=AddNodes(draft=draft, part=f"{at:06}", links=links))
    yield done.model_copy(update={"draft": draft, "nodes": len(nodes), "rules": described.rules})


def failure(effect: ReadNodeFile, error: Exception) -> NodeFileRead:
    return NodeFileRead(workflow=effect.workflow.id, ticket=effect.ticket, error=str(error)[: 4 * LONGEST_MESSAGE])
