"""The `refab nodes` commands, which list nodes, enrol them, and take them out of service."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import refab
from refab_cli.changes import change_each, finish_changes
from refab_cli.groups import list_by_default
from refab_cli.output import format_node_use, notice, print_report, print_result, print_table, say
from refab_cli.parameters import JsonFlag, argument, flag, option
from refab_common.errors import BadInput, Refused
from refab_common.units import format_duration, format_size, parse_duration

if TYPE_CHECKING:
    from refab_common.contracts.api.hosts import WorkerCredential
    from refab_common.contracts.matching import Taint
    from refab_common.contracts.requests.inventory import NodeView

Node = Annotated[str, argument("NODE")]
Nodes = Annotated[list[str], argument("NODE")]
Taints = Annotated[list[str], argument("KEY[=VALUE][:EFFECT]")]
After = Annotated[str, option("DURATION", "Let running jobs stay for this long.")]

app = typer.Typer(name="nodes", help="List nodes, or enrol, cordon, drain, taint, label and remove them.")


def list_nodes(json: bool) -> None:
    advice = "No nodes. `refab nodes join-token` prints the command that enrols one."
    print_report(json, refab.Client().nodes(), _print_list, if_empty=advice)


def _print_list(found: "list[NodeView]") -> None:
    _print_nodes(found)
    if exposed := [node.name for node in found if (node.devices or node.gpus.total) and not node.isolation]:
        say(f"\nDevice isolation is not enforced on {', '.join(exposed)}: a job can open devices it was not granted.")


list_by_default(app, list_nodes)


@app.command()
def join_token(
    valid_for: Annotated[str, option("DURATION", "Let it expire after this long, at most 7d.")] = "15m",
    hosts: Annotated[int, option("N", "Let it enrol this many hosts.")] = 1,
    submit_side: Annotated[bool, flag("--submit-side", "Let them serve users' files to other nodes.")] = False,
    json: JsonFlag = False,
) -> None:
    """Print the command that enrols a host. After it, `refab worker` starts there without a token."""
    client = refab.Client()
    made = client.join_token(valid_for, hosts, submit_side)
    options = " ".join(f"--join {shlex.quote(url)}" for url in client.urls)
    command = f"REFAB_JOIN_TOKEN={made.token} refab worker {options}"
    print_result(json, made.model_dump(mode="json") | {"url": client.url}, command)
    if json:
        return
    join = f"refab nodes join {shlex.quote(client.url)}" + (" --ca FILE" if client.ca else "")
    if client.ca:
        notice(f"First copy {client.ca} to the host, and name that file in REFAB_TLS_CA.")
    notice(f"On a host with the Debian package, put `{join}` in place of the `refab worker` command.")
    if "//127.0.0.1" in client.url:
        notice(
            "On another machine, use this one's name in place of 127.0.0.1. The cluster must then listen on the "
            "network, through `make deploy ARGS='--listen ADDRESS'` or `refab up --listen-all`."
        )


@app.command()
def join(
    url: Annotated[str, argument("URL", "The address of the cluster's gateway.")],
    ca: Annotated[Path | None, option("FILE", "Trust the certificate authority in this PEM file.")] = None,
    node: Annotated[str | None, option("NAME", "Join under this name, and not the host name.")] = None,
    json: JsonFlag = False,
) -> None:
    """Enrol this machine with the token in REFAB_JOIN_TOKEN, and start its worker under systemd."""
    from refab_ops.node.service import UNIT, join_and_start

    name = join_and_start(url, ca, node)
    print_result(json, {"name": name}, f"Node {name} has joined. Its worker runs as {UNIT}, also after a reboot.")


@app.command()
def remove(name: Node, json: JsonFlag = False) -> None:
    """Cut a host off the bus, and forget its node.

    Jobs that run there are lost, and run again elsewhere. To let them finish, cordon the node and wait first.
    """
    refab.Client().remove_node(name)
    print_result(json, {"name": name}, f"Node {name} is removed, and its credential is revoked.")


@app.command()
def credentials(json: JsonFlag = False) -> None:
    """Show which hosts can still read every event. Upgrading a worker limits it to its own node's."""
    print_report(json, refab.Client().worker_credentials(), _print_credentials, if_empty="No worker has a credential.")


def _print_credentials(found: "list[WorkerCredential]") -> None:
    rows = [(one.node, "its own events" if one.restricted else "every event", one.pilot) for one in found]
    print_table(["NODE", "READS", "PILOT"], rows, wrap=["NODE"])


@app.command()
def cordon(names: Nodes, json: JsonFlag = False) -> None:
    """Start no more jobs on nodes. Running jobs go on."""
    _report(names, list(change_each(names, refab.Client().cordon)), json)


@app.command()
def uncordon(names: Nodes, json: JsonFlag = False) -> None:
    """Put cordoned or drained nodes back in service."""
    _report(names, list(change_each(names, refab.Client().uncordon)), json)


@app.command()
def drain(
    names: Nodes,
    after: After = "0s",
    wait: Annotated[bool, flag("--wait", "Return once nothing runs there.")] = False,
    timeout: Annotated[str | None, option("DURATION", "Wait, but only this long.")] = None,
    json: JsonFlag = False,
) -> None:
    """Start no more jobs on nodes, and evict those that run there.

    Evicted jobs run again elsewhere, at no cost in retries. Those with --no-rerun are held.
    """
    after_seconds = parse_duration(after)
    timeout_seconds = None if timeout is None else parse_duration(timeout)
    client = refab.Client()
    changed = list(change_each(names, lambda name: client.drain(name, after_seconds)))
    if wait or timeout:
        changed = client.wait_until_idle(*(node.name for node in changed), timeout=timeout_seconds)
    _report(names, changed, json)
    if timeout and (busy := [node.name for node in changed if node.cpus.used]):
        raise Refused(f"timed out with jobs still on {', '.join(busy)}; the drain carries on")


@app.command()
def taint(name: Node, taints: Taints, after: After = "0s", json: JsonFlag = False) -> None:
    """Keep jobs off a node, unless they --tolerate the taint.

    EFFECT is no-schedule (the default), prefer-no-schedule, or no-execute, which evicts running jobs too.
    """
    from refab.calls.hardware import make_taints

    made = make_taints(taints, after)
    _report([name], [refab.Client().change_node(name, taint=made)], json)


@app.command()
def untaint(name: Node, keys: Annotated[list[str], argument("KEY")], json: JsonFlag = False) -> None:
    """Remove a node's taints."""
    from refab.calls.hardware import make_taints

    bare = [taint.key for taint in make_taints(keys)]
    _report([name], [refab.Client().change_node(name, untaint=bare)], json)


@app.command()
def label(
    name: Node,
    labels: Annotated[list[str] | None, argument("KEY[=VALUE]")] = None,
    remove: Annotated[list[str] | None, option("KEY", "Remove this label. Repeatable.")] = None,
    json: JsonFlag = False,
) -> None:
    """Set a node's labels. One with no value is a trait."""
    changes = dict.fromkeys(_label(word)[0] for word in remove or ()) | dict(map(_label, labels or ()))
    if not changes:
        raise BadInput("give a label to set, like zone=a or avx512, or one to --remove")
    _report([name], [refab.Client().change_node(name, labels=changes)], json)


def _label(word: str) -> tuple[str, str]:
    """Returns the key and value of a label. It accepts only labels that a selector can ask for."""
    from refab_common.contracts.matching import Selector

    with suppress(BadInput):
        key, relation, values = Selector.parse(word)
        if relation in ("", "=") and len(values) < 2:
            return key, "".join(values)
    raise BadInput(f"{word!r} is not a label; write KEY=VALUE with no comma, like zone=a, or a trait, like avx512")


def _report(names: list[str], changed: "list[NodeView]", json: bool) -> None:
    if changed and not json:
        _print_nodes(changed)
    finish_changes(names, changed, json)


def _print_nodes(nodes: "Sequence[NodeView]") -> None:
    rows = [_row(node) for node in nodes]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    cells = [[row[column] or None for column in columns] for row in rows]
    print_table(columns, cells, wrap=["NODE", "GPU MODELS", "USED OUTSIDE", "LABELS", "TAINTS"])


def _row(node: "NodeView") -> dict[str, object]:
    return {
        "NODE": node.name,
        "STATE": node.state,
        "CPUS": format_node_use(node, node.cpus),
        "MEMORY": format_node_use(node, node.memory_bytes, lambda size: format_size(int(size))),
        "GPUS": node.gpus.total and format_node_use(node, node.gpus),
        "GPU MODELS": ", ".join(node.gpu_models),
        "USED OUTSIDE": ", ".join(f"{share:.0%} of {name}" for name, share in node.gpus_used_outside.items()),
        "DEVICES": node.devices,
        "LABELS": " ".join(f"{key}={value}" if value else key for key, value in node.labels.items()),
        "TAINTS": " ".join(map(_taint, node.taints)),
    }


def _taint(taint: "Taint") -> str:
    return f"{taint} (after {format_duration(taint.after)})" if taint.after else str(taint)
