"""`sinfo`, which lists partitions and nodes."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_common.slurm.lists import expand_hosts
from refab_slurm.formats.columns import (
    Column,
    Field,
    parse_letter_format,
    parse_name_format,
    parse_sort_keys,
    print_columns,
)
from refab_slurm.formats.values import compress_hosts, format_moment, format_short_duration, natural_order
from refab_slurm.gateway import Gateway
from refab_slurm.nodes import SHORT_STATES, SlurmNode, list_nodes
from refab_slurm.options import SLURM_VERSION, CommandLine, OptionParser
from refab_slurm.site import CLUSTER_NAME, Partition, Site

HELP = """
Usage: sinfo [OPTIONS]
  -N, --Node              give each node its own line
  -l, --long              show more columns
  -s, --summarize         show one line for each partition
  -R, --list-reasons      list the nodes that are down or drained, and why
  -p, --partition=NAMES   only these partitions
  -n, --nodes=HOSTS       only these nodes
  -t, --states=STATES     only nodes in these states, such as idle,mix
  -o, --format=FORMAT     choose columns by letter, such as "%P %D %t"
  -O, --Format=FIELDS     choose columns by name, such as nodelist,cpusstate
  -S, --sort=LETTERS      sort by these columns
  -e, --exact             do not join nodes of different sizes in one line
  -h, --noheader          leave out the header
"""
PARSER = OptionParser(
    """a|all d|dead e|exact o|format= O|Format= hide R|list-reasons local l|long M|clusters|cluster= noconvert N|Node
    n|nodes= h|noheader p|partition= r|responding S|sort= t|states= s|summarize v|verbose""",
    HELP,
)
FORMATS = {
    ("summarize", False): "%#P %.5a %.10l %.16F %N",
    ("summarize", True): "%#P %.5a %.10l %.16F %N",
    ("Node", False): "%#N %.6D %.#P %6t",
    ("Node", True): "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E",
    ("list-reasons", False): "%20E %9u %19H %N",
    ("list-reasons", True): "%20E %12U %19H %6t %N",
    ("", False): "%#P %.5a %.10l %.6D %.6t %N",
    ("", True): "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N",
}
"""The columns by the option that chooses the kind of list, and by whether `--long` is given."""
STATE_ORDER = ("down", "draining", "drained", "mixed", "allocated", "idle")
OTHER_STATES = "COMPLETING FAIL FUTURE MAINT NO_RESPOND PLANNED POWERED_DOWN POWER_DOWN POWER_UP RESERVED RESV UNKNOWN"
"""Slurm's states that Refab's nodes never have."""


class Group(NamedTuple):
    """The nodes of one line. It has none if no node of its partition is selected."""

    partition: Partition
    nodes: list[SlurmNode]

    def shared(self, value: Callable[[SlurmNode], object], if_none: str = "(null)") -> object:
        return (value(self.nodes[0]) or if_none) if self.nodes else if_none

    def least(self, value: Callable[[SlurmNode], int]) -> str:
        """Writes `4+` if the least is 4 and some nodes have more."""
        values = set(map(value, self.nodes)) or {0}
        return f"{min(values)}{'+' if len(values) > 1 else ''}"

    def node_counts(self) -> list[int]:
        """The numbers of allocated, idle, other and all nodes."""
        allocated = sum(bool(node.allocated_cpus) and not node.is_down for node in self.nodes)
        idle = sum(node.state == "idle" for node in self.nodes)
        return [allocated, idle, len(self.nodes) - allocated - idle, len(self.nodes)]

    def cpu_counts(self) -> list[int]:
        total = sum(node.cpus for node in self.nodes)
        allocated = sum(node.allocated_cpus for node in self.nodes)
        idle = sum(node.cpus - node.allocated_cpus for node in self.nodes if not (node.is_down or node.is_drained))
        return [allocated, idle, total - allocated - idle, total]


def _short_state(node: SlurmNode) -> str:
    return SHORT_STATES.get(node.state, node.state) + node.state_mark


def _time_limit(seconds: float | None, if_none: str) -> str:
    return format_short_duration(seconds) if seconds else if_none


def _marked_name(partition: Partition) -> str:
    return f"{partition.name}*" if partition.is_default else partition.name


def _slashed(counts: list[int]) -> str:
    return "/".join(map(str, counts))


TOTALS: list[Field[Group]] = [
    Field("A", "nodeai", "NODES(A/I)", lambda group: _slashed(group.node_counts()[:2])),
    Field("C", "cpusstate", "CPUS(A/I/O/T)", lambda group: _slashed(group.cpu_counts())),
    Field("D", "nodes", "NODES", lambda group: len(group.nodes)),
    Field("F", "nodeaiot", "NODES(A/I/O/T)", lambda group: _slashed(group.node_counts())),
    Field("N", "nodelist", "NODELIST", lambda group: compress_hosts(node.name for node in group.nodes)),
]
SIZES: list[Field[Group]] = [
    Field("c", "cpus", "CPUS", lambda group: group.least(lambda node: node.cpus)),
    Field("m", "memory", "MEMORY", lambda group: group.least(lambda node: node.memory_mib)),
    Field("X", "sockets", "SOCKETS", lambda group: group.least(lambda node: node.cpus)),
    Field("z", "socketcorethread", "S:C:T", lambda group: f"{group.least(lambda node: node.cpus)}:1:1"),
]
"""Nodes that differ in these share a line unless `--exact` is given. Each CPU is shown as a socket with one core."""
FIELDS: list[Field[Group]] = [
    *TOTALS,
    *SIZES,
    Field("a", "available", "AVAIL", lambda _: "up"),
    Field("b", "features_act", "ACTIVE_FEATURES", lambda group: group.shared(lambda node: node.features)),
    Field("d", "disk", "TMP_DISK", lambda _: 0),
    Field("e", "freemem", "FREE_MEM", lambda _: "N/A"),
    Field("E", "reason", "REASON", lambda group: group.shared(lambda node: node.reason, "none")),
    Field("f", "features", "AVAIL_FEATURES", lambda group: group.shared(lambda node: node.features)),
    Field("g", "groups", "GROUPS", lambda _: "all"),
    Field("G", "gres", "GRES", lambda group: group.shared(SlurmNode.gres)),
    Field("h", "oversubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
    Field(
        "H",
        "timestamp",
        "TIMESTAMP",
        lambda group: group.shared(lambda node: format_moment(node.reason_time, ""), "Unknown"),
    ),
    Field("l", "time", "TIMELIMIT", lambda group: _time_limit(group.partition.max_time, "infinite")),
    Field("L", "defaulttime", "DEFAULTTIME", lambda group: _time_limit(group.partition.default_time, "n/a")),
    Field("n", "nodehost", "HOSTNAMES", lambda group: group.shared(lambda node: node.name, "")),
    Field("o", "nodeaddr", "NODE_ADDR", lambda group: group.shared(lambda node: node.name, "")),
    Field("O", "cpusload", "CPU_LOAD", lambda _: "N/A"),
    Field("p", "prioritytier", "PRIO_TIER", lambda _: 1),
    Field("P", "partition", "PARTITION", lambda group: _marked_name(group.partition)),
    Field("r", "root", "ROOT", lambda _: "no"),
    Field("R", "partitionname", "PARTITION", lambda group: group.partition.name),
    Field("s", "size", "JOB_SIZE", lambda _: "1-infinite"),
    Field("t", "statecompact", "STATE", lambda group: group.shared(_short_state, "n/a")),
    Field("T", "statelong", "STATE", lambda group: group.shared(lambda node: node.state + node.state_mark, "n/a")),
    Field("u", "user", "USER", lambda _: "Unknown"),
    Field("U", "userlong", "USER", lambda _: "Unknown"),
    Field("v", "version", "VERSION", lambda _: SLURM_VERSION),
    Field("V", "cluster", "CLUSTER", lambda _: CLUSTER_NAME),
    Field("w", "weight", "WEIGHT", lambda _: 1),
    Field("Y", "cores", "CORES", lambda _: 1),
    Field("Z", "threads", "THREADS", lambda _: 1),
    Field("", "allocmem", "ALLOCMEM", lambda group: group.shared(lambda node: node.allocated_mib, "0")),
    Field("", "gresused", "GRES_USED", lambda group: group.shared(lambda node: node.gres("used"))),
]


def run(arguments: list[str]) -> int:
    line = PARSER.parse(arguments).with_defaults_from({"SINFO_PARTITION": "partition", "SINFO_SORT": "sort"})
    options = line.options
    columns = _columns(options)
    gateway = Gateway()
    wanted = line.items_of("partition")
    partitions = [one for one in Site(gateway).partitions_with_time_limits() if not wanted or one.name in wanted]
    groups = _groups(partitions, _selected_nodes(gateway, line), columns, options)
    for field, is_reversed in reversed(parse_sort_keys(options.get("sort", "N" if "Node" in options else ""), FIELDS)):
        groups.sort(key=lambda group: natural_order(str(field.value(group))), reverse=is_reversed)
    if "long" in options and "noheader" not in options:
        print(time.ctime())
    print_columns(columns, groups, "noheader" not in options)
    return 0


def _columns(options: dict[str, str]) -> list[Column[Group]]:
    if "Format" in options:
        return parse_name_format(options["Format"], FIELDS)
    kind = next(kind for kind, _ in FORMATS if not kind or kind in options)
    from_variable = None if kind or "long" in options else os.environ.get("SINFO_FORMAT")
    return parse_letter_format(options.get("format") or from_variable or FORMATS[kind, "long" in options], FIELDS)


def _selected_nodes(gateway: Gateway, line: CommandLine) -> list[SlurmNode]:
    options = line.options
    states = {state.lower() for state in line.items_of("states")} - {"all"}
    if unknown := states - {*STATE_ORDER, *SHORT_STATES.values(), *OTHER_STATES.lower().split()}:
        raise BadInput(f"Invalid node state specified: {min(unknown)}; valid states include {','.join(STATE_ORDER)}")
    names = set(expand_hosts(options.get("nodes", "")))
    return [
        node
        for node in list_nodes(gateway)
        if (not names or node.name in names)
        and (not states or states & _state_names(node))
        and (node.reason or "list-reasons" not in options)
        and (node.state_mark or "dead" not in options)
        and not (node.state_mark and "responding" in options)
    ]


def _state_names(node: SlurmNode) -> set[str]:
    """The words of `--states` that select the node. As in Slurm, a drained node also counts as idle."""
    names = {node.state, node.base_state} | ({"drain"} if node.is_drained else set())
    return names | {SHORT_STATES.get(name, name) for name in names} | ({"no_respond"} if node.state_mark else set())


def _groups(
    partitions: list[Partition], nodes: list[SlurmNode], columns: list[Column[Group]], options: dict[str, str]
) -> list[Group]:
    """Joins the nodes that have the same values in all the columns that are shown."""
    may_differ = TOTALS if "exact" in options else TOTALS + SIZES
    fields = [column.field for column in columns if column.field not in may_differ]
    shows_partition = any(field.letter in ("P", "R") for field in fields)
    groups: dict[object, Group] = {}
    for partition in partitions:
        members = [node for node in nodes if partition.has_node(node.json)]
        for node in sorted(members, key=lambda node: STATE_ORDER.index(node.state)):
            values = tuple(field.value(Group(partition, [node])) for field in fields)
            key = (values, (node.name, partition.name) if "Node" in options else None)
            group = groups.setdefault(key, Group(partition, []))
            if node not in group.nodes:
                group.nodes.append(node)
        if shows_partition and not members and "Node" not in options:
            groups[partition.name] = Group(partition, [])
    for group in groups.values():
        group.nodes.sort(key=lambda node: natural_order(node.name))
    return list(groups.values())
