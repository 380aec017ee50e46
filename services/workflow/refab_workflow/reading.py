"""Reading a node's file as the node starts, and the notices that tell the core what it held."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from refab_common.contracts.workflows import AddNodes, Node
from refab_common.errors import BadInput
from refab_common.graphs import in_parts
from refab_common.system.unix_users import NoUnixUser, acting_as, acting_as_stranger, choose_user, own_name
from refab_jobfiles.described import Described, ReadContext
from refab_jobfiles.reading import read_node_file
from refab_workflow.domain.core import NodeFileRead, NodesRead
from refab_workflow.domain.steps import ReadNodeFile

LONGEST_MESSAGE = 500


def read_as_owner(order: ReadNodeFile, environment: Mapping[str, str], id: str | None, allow_root: bool) -> Described:
    mapped = order.workflow.unix_user
    try:
        user = choose_user(mapped, allow_root)
        with acting_as_stranger() if os.getuid() and mapped != own_name() else acting_as(user):
            return read(order, environment, id)
    except NoUnixUser as error:
        raise BadInput(f"the workflow service did not read {order.file.path}: {error}") from None
    except PermissionError as error:
        raise BadInput(f"{error.filename}: cannot be read ({error.strerror}); check its permissions") from None


def read(order: ReadNodeFile, environment: Mapping[str, str], id: str | None) -> Described:
    if not os.path.isfile(order.file.path):  # Reading a pipe would never end.
        raise BadInput(f"the workflow service sees no file {order.file.path}")
    root = order.workflow.source.folder if order.workflow.source else order.file.folder
    context = ReadContext(Path(order.file.folder), Path(root), environment, node=order.variables, id=id)
    described = read_node_file(order.file, context)
    if described.missing and not described.is_workflow:
        raise BadInput(next(iter(described.missing)))
    return described


def notices(
    order: ReadNodeFile, described: Described, nodes: list[Node], draft: str, id: str | None
) -> Iterator[NodesRead | NodeFileRead]:
    """`nodes` are the described ones, as the gateway has prepared them."""
    warnings = tuple(warning[:LONGEST_MESSAGE] for warning in described.warnings[:20])
    done = NodeFileRead(workflow=order.workflow.id, ticket=order.ticket, warnings=warnings)
    if not described.is_workflow and len(nodes) == 1 and not order.is_partly_done:
        yield done.model_copy(update={"task": nodes[0].job, "id": id})
        return
    for at, links in enumerate(in_parts(nodes)):
        yield NodesRead(part=AddNodes(draft=draft, part=f"{at:06}", links=links))
    yield done.model_copy(update={"draft": draft, "nodes": len(nodes), "rules": described.rules})


def failure(order: ReadNodeFile, error: Exception) -> NodeFileRead:
    return NodeFileRead(workflow=order.workflow.id, ticket=order.ticket, error=str(error)[: 4 * LONGEST_MESSAGE])
