"""Turns the simple parts of a submit file's `requirements` into selectors on node labels."""

from collections.abc import Iterator

from refab_common.contracts.matching import Selector
from refab_common.errors import BadInput
from refab_jobfiles.condor.expressions import Term, parse

_LABELS = {"arch": "arch", "opsys": "os", "machine": "node", "glibc": "glibc", "glibcversion": "glibc"}
"""Refab's label for each of HTCondor's attributes of a machine."""
_ARCHITECTURES = {"intel": "i686", "arm64": "aarch64"}
_RELATIONS = {"==": "=", "=?=": "=", "!=": "!=", "=!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
"""The relation that holds once the two sides are swapped."""
_COVERED_BY_REQUESTS = (
    "memory",
    "cpus",
    "disk",
    "gpus",
    "hasfiletransfer",
    "hasdocker",
    "hassingularity",
    "has_singularity",
)
"""Attributes for which Refab has no label, because the job's requests already cover them."""


def selectors_of(expression: str) -> tuple[list[str], list[str]]:
    """Returns the selectors, and the text of each condition that cannot be one."""
    selectors, others = [], []
    for term in _operands(parse(expression), "&&"):
        if selector := _selector(term):
            selectors.append(str(selector))
        elif term != Term("value", (True,)):
            try:
                others.append(str(term))
            except RecursionError:
                others.append("a very long condition")
    return selectors, others


def is_standard(selector: str) -> bool:
    """Says whether the selector tests a label that every worker has."""
    return Selector.parse(selector).key in _LABELS.values()


def _operands(term: Term, sign: str) -> Iterator[Term]:
    """Yields the operands of a chain such as `a && b && c`. It uses no recursion, because a chain can be long."""
    pending = [term]
    while pending:
        term = pending.pop()
        if term.kind == sign:
            pending += reversed(term.parts)
        else:
            yield term


def _selector(term: Term) -> Selector | None:
    """Returns the selector that means the same as the condition, if there is one."""
    if term.kind == "||":  # Only alternatives for one attribute, as in `Machine == "a" || Machine == "b"`.
        alternatives = [_selector(alternative) for alternative in _operands(term, "||")]
        equalities = [one for one in alternatives if one and one.relation == "="]
        if equalities != alternatives or len({one.key for one in equalities}) > 1:
            return None
        return equalities[0]._replace(values=tuple(value for one in equalities for value in one.values))
    if term.kind in ("name", "!"):  # `X` means `X == true`, and `!X` means `X == false`.
        name = term.parts[0] if term.kind == "!" else term
        term = Term("==", (name, Term("value", (term.kind == "name",))))
    if term.kind not in _RELATIONS:
        return None
    relation = _RELATIONS[term.kind]
    name, value = term.parts
    if name.kind == "value":
        relation = _MIRRORED.get(relation, relation)
        name, value = value, name
    if (name.kind, value.kind) != ("name", "value"):
        return None
    attribute = name.parts[0].lower().removeprefix("target.")
    wanted = value.parts[0]
    if attribute in _COVERED_BY_REQUESTS or "." in attribute:
        return None
    key = _LABELS.get(attribute, attribute)
    if wanted is None or isinstance(wanted, bool):  # This tests whether the node has the trait.
        return Selector(key, "" if bool(wanted) == (relation == "=") else "!", ()) if "=" in relation else None
    text = _ARCHITECTURES.get(str(wanted).lower(), str(wanted).lower()) if key in ("arch", "os") else str(wanted)
    try:
        return None if "," in text else Selector.parse(f"{key}{relation}{text}")
    except BadInput:
        return None
