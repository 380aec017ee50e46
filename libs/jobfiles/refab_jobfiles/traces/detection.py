"""Reads a simulation's workload and cluster, whose formats are told from their content."""

import os
from pathlib import Path

from refab_common.contracts.cluster import ClusterConfig, NodeConfig
from refab_common.errors import BadInput
from refab_common.text_files.source import error_at, read_source
from refab_common.units import MIB
from refab_jobfiles.cluster import read_cluster
from refab_jobfiles.traces import alibaba, event_export, swf
from refab_jobfiles.traces.workload import Workload, read_json_lines

LARGEST_TRACE = 256 * MIB


def read_workload(path: Path) -> Workload:
    workload = _read_any(path, read_source(path, LARGEST_TRACE, comments=(";",)).split("\n"))
    if not workload.jobs:
        causes = "".join(f", only {count} with {cause}" for cause, count in workload.skipped.items())
        raise error_at(path, 1, f"there are no jobs to simulate{causes}; check that the file is whole")
    return workload


def _read_any(path: Path, lines: list[str]) -> Workload:
    number, first = next(((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()), (1, ""))
    if event_export.is_export(first):
        return event_export.read_export(path, lines)
    if not first or first.startswith(("{", "[")):
        return read_json_lines(path, lines)
    if header := alibaba.find_header(lines):
        return alibaba.read_pods(path, lines, header)
    if swf.is_swf(first):
        return swf.read_swf(path, lines)
    raise error_at(path, number, "this is not JSON Lines, an SWF log, an Alibaba pod list or an event export")


def read_simulated_cluster(path: Path | None, workload: Workload) -> ClusterConfig:
    """Reads a cluster file or a node list. Without one, it makes a node as large as the log's own machine."""
    if path is None:
        if workload.processors is None:
            raise BadInput("give --cluster; only an SWF log with MaxProcs or MaxNodes in its header can do without")
        node = NodeConfig.model_validate({"name": "machine", "cpus": workload.processors, "memory": "1T"})
        return ClusterConfig(nodes=(node,))
    if os.path.isfile(path):  # A pipe can be read only once.
        lines = read_source(path).split("\n")
        if header := alibaba.find_header(lines):
            return alibaba.read_nodes(path, lines, header)
    return read_cluster(path)
