"""Sorts the alternatives of a `periodic_remove` or `periodic_hold` expression by what Refab can do with them."""

import re
from typing import NamedTuple

from refab_common.errors import BadInput
from refab_jobfiles.condor.exit_policy import LONGEST_EXPRESSION
from refab_jobfiles.condor.expressions import MIRRORED, Term, has_names, normal_text, operands, parse, value_of

_STATUSES = {"idle": 1, "running": 2, "held": 5}
"""The values of HTCondor's JobStatus that have names."""
_RUN_TIME = re.compile(
    r"\((time\(\)|currenttime) - (jobcurrentstart(executing)?date|jobstartdate|shadowbday)\)"
    r"|remotewallclocktime|\(remotewallclocktime - cumulativesuspensiontime\)"
)
_TIME_IN_STATUS = re.compile(r"\((time\(\)|currenttime) - enteredcurrentstatus\)")
_RESTARTS = ("numjobstarts", "numshadowstarts", "jobruncount", "numholds", "numsystemholds")
_USAGE = ("memoryusage", "residentsetsize", "residentsetsize_raw", "imagesize", "diskusage", "diskusage_raw")


class PeriodicPolicy(NamedTuple):
    """The alternatives of one expression. Those that are not a time limit are kept as text, for messages."""

    time_limit: float | None
    clean_ups: list[str]
    """These concern only a job that waits, is held, keeps restarting or overruns its request.

    A job that runs as its author expects never meets them, so it has the same result without them.
    """
    others: list[str]


class _Comparison(NamedTuple):
    """The quantity is on the left and in lower case. `number` is None unless the other side is a constant."""

    quantity: str
    sign: str
    number: float | None


def read_periodic_policy(text: str) -> PeriodicPolicy:
    if len(text) > 4 * LONGEST_EXPRESSION:
        raise BadInput(f"the expression is over the limit of {4 * LONGEST_EXPRESSION} characters; shorten it")
    limits: list[float] = []
    clean_ups: list[str] = []
    others: list[str] = []
    for alternative in operands(parse(text), "||"):
        if not (has_names(alternative) or value_of(alternative, {})):
            continue
        if limit := _time_limit(alternative):
            limits.append(limit)
        elif _is_clean_up(alternative):
            clean_ups.append(str(alternative))
        else:
            others.append(str(alternative))
    return PeriodicPolicy(min(limits, default=None), clean_ups, others)


def _comparison(term: Term) -> _Comparison:
    if term.kind not in MIRRORED:
        return _Comparison("", "", None)
    left, right = term.parts
    sign = term.kind
    if not has_names(left) or normal_text(right) in _USAGE:
        left, right, sign = right, left, MIRRORED[sign]
    number = _STATUSES.get(normal_text(right)) if has_names(right) else value_of(right, {})
    return _Comparison(
        normal_text(left), "==" if sign == "=?=" else sign, number if isinstance(number, int | float) else None
    )


def _time_limit(term: Term) -> float | None:
    """Reads a condition such as `JobStatus == 2 && time() - EnteredCurrentStatus > 3600`."""
    comparisons = set(map(_comparison, operands(term, "&&")))
    is_running = _Comparison("jobstatus", "==", _STATUSES["running"])
    if len(rest := comparisons - {is_running}) != 1:
        return None
    quantity, sign, seconds = rest.pop()
    is_run_time = _RUN_TIME.fullmatch(quantity) or (is_running in comparisons and _TIME_IN_STATUS.fullmatch(quantity))
    return seconds if is_run_time and sign in (">", ">=") and seconds and 0 < seconds <= 10**9 else None


def _is_clean_up(term: Term) -> bool:
    if term.kind in ("&&", "||"):
        return (any if term.kind == "&&" else all)(map(_is_clean_up, term.parts))
    quantity, sign, number = _comparison(term)
    if quantity == "jobstatus":
        return sign == "==" and number in (_STATUSES["idle"], _STATUSES["held"])
    if quantity in ("holdreasoncode", "holdreasonsubcode"):
        return sign == "=="
    if quantity in _RESTARTS and number is not None:
        in_first_run = 0 if quantity.endswith("holds") else 1
        return (sign == ">" and number >= in_first_run) or (sign in (">=", "==") and number > in_first_run)
    return quantity in _USAGE and sign in (">", ">=")
