"""Turns `on_exit_remove`, `on_exit_hold` and `periodic_release` into the exit rules of a job's spec.

The scheduler evaluates no ClassAd expression. An expression may compare the exit status, the number of tries and the
time on hold only with constants, so its value can change only at those constants. This module evaluates it once for
each range between them, and writes a rule for each range in which the job is held or runs again.
"""

import errno
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from math import ceil, floor
from typing import Any, NamedTuple

from refab_common.contracts.jobs.exit_rules import Ending, ExitRule
from refab_common.errors import BadInput
from refab_jobfiles.condor.expressions import Term, has_names, normal_text, parse, value_of

LONGEST_EXPRESSION = 500
MOST_CONSTANTS = 8
"""How many different constants one expression may compare each quantity with."""

_TRIES = ("numjobstarts", "numjobcompletions", "jobruncount", "numshadowstarts")
_QUANTITIES = {"exitcode": "exit-code", "exitsignal": "signal"} | dict.fromkeys(_TRIES, "tries")
"""The attributes that an expression may compare, each with the quantity that it stands for."""
_QUANTITIES_ON_HOLD = _QUANTITIES | {
    "numholds": "tries",
    "holdreasoncode": "hold-code",
    "holdreasonsubcode": "hold-subcode",
    "secondsheld": "seconds",  # This is the name that `_name` gives to `time() - EnteredCurrentStatus`.
}
_COMPARISONS = ("==", "!=", "=?=", "=!=", "<", "<=", ">", ">=")
_RUNNING, _HELD = 2, 5
"""The values of HTCondor's JobStatus."""
_HELD_BY_POLICY = 3
_OTHER_HOLDS: dict[Ending, int] = {"undelivered": 12, "missing-input": 13, "missing-folder": 14}
"""The other endings after which Refab holds a job, each with HTCondor's HoldReasonCode. Their subcode is an errno."""


class Condition(NamedTuple):
    """A checked expression, with each quantity that it compares and the constant that it compares it with."""

    term: Term
    constants: frozenset[tuple[str, float]]

    def value(self, attributes: dict[str, Any]) -> Any:
        return value_of(self.term, attributes)

    def false_if_undefined(self) -> "Condition":
        return Condition(Term("?:", (self.term, Term("value", (False,)))), self.constants)


def parse_condition(text: str, is_on_hold: bool = False) -> Condition:
    """Refuses an expression that uses anything else than the attributes that Refab knows, compared with constants."""
    if len(text) > LONGEST_EXPRESSION:
        raise BadInput(f"the expression is over the limit of {LONGEST_EXPRESSION} characters; shorten it")
    constants: set[tuple[str, float]] = set()
    term = _checked(parse(text), _QUANTITIES_ON_HOLD if is_on_hold else _QUANTITIES, constants)
    quantities = [quantity for quantity, _ in constants]
    if any(quantities.count(quantity) > MOST_CONSTANTS for quantity in quantities):
        raise BadInput(f"it compares one attribute with more than {MOST_CONSTANTS} numbers; use ranges")
    return Condition(term, frozenset(constants))


def _name(term: Term) -> str:
    """Returns the attribute that the term stands for, or an empty text."""
    text = normal_text(term)
    if text in ("(time() - enteredcurrentstatus)", "(currenttime - enteredcurrentstatus)"):
        return "secondsheld"
    return text if term.kind == "name" else ""


def _checked(term: Term, quantities: dict[str, str], constants: set[tuple[str, float]]) -> Term:
    """Returns the term with one name for the time on hold, and adds the constants that it finds."""
    if term.kind in ("&&", "||", "!"):
        return Term(term.kind, tuple(_checked(part, quantities, constants) for part in term.parts))
    if (term.kind == "value" and not isinstance(term.parts[0], str)) or _name(term) == "exitbysignal":
        return term
    for attribute, other in (term.parts, term.parts[::-1]) if term.kind in _COMPARISONS else ():
        name = _name(attribute)
        constant = value_of(other, {})
        is_constant = not has_names(other) and isinstance(constant, int | float | None)
        if is_constant and name in ("exitbysignal", "jobstatus", *quantities):
            if name in quantities and constant is not None and 0 <= constant <= 10**9:
                constants.add((quantities[name], constant))
            return Term(term.kind, tuple(Term("name", (name,)) if part is attribute else part for part in term.parts))
    known = "ExitCode, ExitBySignal, ExitSignal and NumJobStarts"
    if quantities is _QUANTITIES_ON_HOLD:
        known = "NumJobStarts, HoldReasonCode, ExitCode and (time() - EnteredCurrentStatus)"
    raise BadInput(f"Refab cannot evaluate {term}; it can compare {known} with constants, and join those with && or ||")


class ExitPolicy(NamedTuple):
    """The expressions of one job. None stands for one that its file does not have."""

    remove: tuple[Condition, ...]
    """The job runs again if there is any of these, and all of them are false."""
    hold: Condition | None
    release: Condition | None
    hold_subcode: int = 0
    """The HoldReasonSubCode of a job that `hold` has held."""

    def constants(self, quantity: str) -> set[float]:
        conditions = filter(None, (*self.remove, self.hold, self.release))
        return {constant for one in conditions for name, constant in one.constants if name == quantity}

    def ranges(self, quantity: str, lowest: int, highest: int) -> list[tuple[int, int]]:
        """Splits the whole numbers into ranges, within each of which no comparison of the quantity changes."""
        edges = {edge for constant in self.constants(quantity) for edge in (ceil(constant), floor(constant) + 1)}
        starts = sorted({lowest, *(edge for edge in edges if lowest < edge <= highest)})
        return [(start, following - 1) for start, following in zip(starts, [*starts[1:], highest + 1], strict=True)]

    def release_delay(self, attributes: dict[str, Any], hold_code: int) -> float | None:
        """Returns after how many seconds on hold the job is released, or None if it never is."""
        subcode = self.hold_subcode if hold_code == _HELD_BY_POLICY else errno.ENOENT
        on_hold = attributes | {"jobstatus": _HELD, "holdreasoncode": hold_code, "holdreasonsubcode": subcode}
        for seconds in sorted({0, *self.constants("seconds")}):
            if self.release and self.release.value(on_hold | {"secondsheld": seconds + 0.5}):
                return seconds
        return None

    def decide(self, ending: Ending, attributes: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the action of a rule, or None if the attempt is treated like that of any other job."""
        if ending in _OTHER_HOLDS:
            delay = self.release_delay(attributes, _OTHER_HOLDS[ending])
            return None if delay is None else {"action": "retry", "delay": max(1, delay)}
        if self.hold and self.hold.value(attributes):
            delay = self.release_delay(attributes, _HELD_BY_POLICY)
            return {"action": "hold"} if delay is None else {"action": "retry", "delay": max(1, delay)}
        # As in HTCondor, a job leaves the queue if its `on_exit_remove` is undefined.
        if self.remove and all(one.value(attributes) == False for one in self.remove):  # noqa: E712
            return {"action": "retry"}
        return None

    def endings(self) -> Iterator[tuple[Ending, tuple[int, int], dict[str, Any]]]:
        """Yields each kind of ending with a range of exit statuses, and the attributes that the job then has."""
        for first, last in self.ranges("exit-code", 0, 255):
            yield "exit-code", (first, last), {"exitbysignal": False, "exitcode": first}
        for first, last in self.ranges("signal", 1, 127):
            yield "signal", (128 + first, 128 + last), {"exitbysignal": True, "exitsignal": first}
        for ending in _OTHER_HOLDS:
            yield ending, (0, 255), {}


@lru_cache(64)  # The jobs of one file nearly always have the same expressions.
def exit_rules(policy: ExitPolicy) -> tuple[ExitRule, ...]:
    rules: list[ExitRule] = []
    unlimited = 2 * 10**9
    for (ending, statuses, attributes), (first, last) in product(
        policy.endings(), policy.ranges("tries", 1, unlimited)
    ):
        tries = dict.fromkeys((*_TRIES, "numholds"), first)
        if action := policy.decide(ending, attributes | tries | {"jobstatus": _RUNNING}):
            last_try = None if last == unlimited else last
            rules.append(ExitRule(ending=ending, statuses=statuses, first_try=first, last_try=last_try, **action))
    return tuple(rules)
