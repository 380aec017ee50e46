"""Reads logs in the Standard Workload Format (SWF), filtered as in the study by Gaussier et al. (SC 2015)."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_common.text_files.source import error_at
from refab_jobfiles.traces.workload import Workload, WorkloadJob, read_records

_FIELDS = 18
_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(\.[0-9]*)?")
_PARTIAL_STATUSES = (2, 3, 4)
"""A suspended job has a line with one of these statuses for each part of its run, and one for the whole."""


class _Record(NamedTuple):
    """The fields of one line that are used. `allocated` and `requested` count processors, and `limit` is in seconds."""

    id: str
    submit: float
    runtime: float
    allocated: float
    requested: float
    limit: float
    status: float
    user: str


def is_swf(first_line: str) -> bool:
    return bool(re.match(r"\s*(;|[0-9]+\s+-?[0-9])", first_line))


def read_swf(path: Path, lines: list[str]) -> Workload:
    processors = _processors(path, lines)
    records = []
    for number, line in enumerate(lines, 1):
        if fields := line.partition(";")[0].split():
            try:
                records.append((number, _record(fields)))
            except BadInput as error:
                raise error_at(path, number, str(error)) from None
    has_limits = any(record.limit > 0 for _, record in records)
    line_counts = Counter(record.id for _, record in records)
    skipped: Counter[str] = Counter()

    def read(record: _Record) -> WorkloadJob | None:
        if reason := _reason_to_skip(record, processors, has_limits, line_counts[record.id]):
            skipped[reason] += 1
            return None
        job = WorkloadJob(
            id=record.id,
            submit=record.submit,
            runtime=min(record.runtime, record.limit) if has_limits else record.runtime,
            time_limit=record.limit if has_limits else None,
            cpus=record.requested if record.requested > 0 else record.allocated,
            owner=f"user{record.user}",
        )
        return job.model_copy(update={"memory": 0})

    return Workload(read_records(path, records, read, "id"), processors, skipped)


def _processors(path: Path, lines: list[str]) -> int | None:
    for label in ("MaxProcs", "MaxNodes"):
        header = re.compile(rf"\s*;\s*{label}\s*:\s*([^\s(]+)", re.IGNORECASE)
        for number, line in enumerate(lines, 1):
            if (match := header.match(line)) and match[1] not in ("-1", "0"):
                if not re.fullmatch("[1-9][0-9]{0,5}", match[1]):
                    raise error_at(path, number, f"{label} must be a whole number below a million, not {match[1]!r}")
                return int(match[1])
    return None


def _record(fields: list[str]) -> _Record:
    if len(fields) < _FIELDS:
        raise BadInput(f"an SWF job has {_FIELDS} numbers, and this line has {len(fields)}; mend it or start it with ;")

    def number(field: int) -> float:
        if not _NUMBER.fullmatch(text := fields[field - 1]):
            raise BadInput(f"field {field} must be a number, not {text!r}; write -1 where it is unknown")
        return float(text)

    return _Record(fields[0], number(2), number(4), number(5), number(8), number(9), number(11), fields[11])


def _reason_to_skip(record: _Record, processors: int | None, has_limits: bool, lines: int) -> str | None:
    size = max(record.allocated, record.requested)
    reasons = {
        "only a part of a job": lines > 1 and record.status in _PARTIAL_STATUSES,
        "more processors than the machine": processors and size > processors,
        "no processors": size <= 0,
        "no run time": record.runtime <= 0,
        "no requested time": has_limits and record.limit <= 0,
        "no submit time": record.submit < 0,
    }
    return next((reason for reason, found in reasons.items() if found), None)
