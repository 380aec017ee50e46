"""Reads the node and pod lists of Alibaba's GPU cluster trace of 2023.

A *pod* is Kubernetes' word for a job. Columns that end in `_milli` count thousandths of a CPU or a GPU, and `WHOLE` is
1,000 of those.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from refab_common.contracts.cluster import EMULATED, ClusterConfig, NodeConfig
from refab_common.errors import BadInput
from refab_common.text_files.source import error_at
from refab_common.tree import WHOLE
from refab_common.units import MIB
from refab_common.validation import checked
from refab_jobfiles.traces.workload import Workload, WorkloadJob, read_records

_NODE_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu")  # `sn` is the serial number that names a node.
_POD_COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli")
_TIME_COLUMNS = ("creation_time", "deletion_time")
_MOST_TITLE_LINES = 20

Row = dict[str, str]


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]


def find_header(lines: list[str]) -> Header | None:
    """Finds the header of either list.

    A spreadsheet may have put a title above it, or changed its delimiter or case.
    """
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], 1):
        for delimiter in ",;\t|":
            cells = [cell.strip().strip('"').strip() for cell in line.split(delimiter)]
            columns = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
            if len({"cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "sn"}.intersection(columns)) > 1:
                return Header(number, delimiter, columns)
    return None


def read_nodes(path: Path, lines: list[str], header: Header) -> ClusterConfig:
    if "gpu_milli" in header.columns:
        raise error_at(path, header.line, "this is a list of pods, not of nodes; give it to --jobs")
    return ClusterConfig(nodes=tuple(read_records(path, _rows(path, lines, header, _NODE_COLUMNS), _node, "name")))


def read_pods(path: Path, lines: list[str], header: Header) -> Workload:
    if "sn" in header.columns:
        raise error_at(path, header.line, "this is a list of nodes, not of pods; give it to --cluster")
    has_times = any(column in header.columns for column in _TIME_COLUMNS)
    rows = _rows(path, lines, header, _POD_COLUMNS + _TIME_COLUMNS if has_times else _POD_COLUMNS)
    return Workload(read_records(path, rows, _pod, "id"), timed=has_times)


def _rows(path: Path, lines: list[str], header: Header, needed: tuple[str, ...]) -> Iterator[tuple[int, Row]]:
    for column in needed:
        if (count := header.columns.count(column)) != 1:
            cause = f"the column {column} is {'given twice' if count else 'missing'}"
            raise error_at(path, header.line, f"{cause}; this list needs {', '.join(needed)}")
    below = (line + "\n" for line in lines[header.line :])
    reader = csv.reader(below, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    width = max(position for position, column in enumerate(header.columns, 1) if column)
    empty = True
    try:
        for cells in reader:
            number = header.line + reader.line_num
            cells = [cell.strip() for cell in cells]
            if not any(cells):
                continue
            if len(cells) < width or any(cells[width:]):
                raise error_at(path, number, f"this row has {len(cells)} cells, and the header has {width}; mend it")
            if re.fullmatch(r"(grand )?(totals?|sum):?", cells[header.columns.index(needed[0])], re.IGNORECASE):
                raise error_at(path, number, "this row is a total of the others; remove it")
            empty = False
            yield number, dict(zip(header.columns, cells, strict=False))
    except csv.Error as error:
        raise error_at(path, header.line + reader.line_num, f"this is not CSV ({error}); check its quotes") from None
    if empty:
        raise error_at(path, header.line, "there are no rows under this header; check that the file is whole")


def _whole_number(row: Row, column: str, most: int = 10**9) -> int:
    # `12.000` may be twelve thousand, so only one or two zeros pass as decimals.
    match = re.fullmatch(r"([0-9]{1,18})(?:[.,]00?)?", _without_exponent(row[column]))
    if not match or int(match[1]) > most:
        raise BadInput(f"{column} must be a whole number from 0 to {most}, in plain digits, not {row[column]!r}")
    return int(match[1])


def _without_exponent(text: str) -> str:
    """Turns `1.2000E+04` into 12000. `1.2E+04` stays as it is, because a spreadsheet may have rounded it."""
    if match := re.fullmatch(r"([0-9])\.([0-9]+)[eE]\+?([0-9]{1,2})", text):
        decimals, power = match[2], int(match[3])
        if len(decimals) >= power and not decimals[power:].strip("0"):
            return match[1] + decimals[:power]
    return text


def _node(row: Row) -> NodeConfig:
    size = {"cpus": _whole_number(row, "cpu_milli") / WHOLE, "memory": _whole_number(row, "memory_mib")}
    gpus = {"model": row.get("model") or EMULATED, "count": _whole_number(row, "gpu", 1024)}
    return checked(NodeConfig, name=row["sn"], gpus=gpus, **size)


def _pod(row: Row) -> WorkloadJob:
    count, share = _whole_number(row, "num_gpu", 1024), _whole_number(row, "gpu_milli", WHOLE)
    gpus = share / WHOLE if count == 1 else count
    models = sorted({model.strip() for model in row.get("gpu_spec", "").split("|")} - {""})
    created = started = deleted = 0
    if "creation_time" in row:
        created, deleted = (_whole_number(row, column, 10**10) for column in _TIME_COLUMNS)
        started = _whole_number(row, "scheduled_time", 10**10) if row.get("scheduled_time") else created
        if deleted < started:
            raise BadInput(f"the pod is deleted at {deleted}, before it starts at {started}; correct its times")
    model = "|".join(models) if gpus and models else None
    job = WorkloadJob(id=row["name"], submit=created, runtime=deleted - started, gpus=gpus, gpu_model=model)
    size = {"cpus": _whole_number(row, "cpu_milli") / WHOLE, "memory": _whole_number(row, "memory_mib") * MIB}
    return job.model_copy(update=size)  # This skips validation, because a pod may ask for no CPUs or no memory.
