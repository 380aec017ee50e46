"""The simple parts of a `requirements` expression, as selectors."""

from collections.abc import Iterator

from refab_common.contracts.matching import Selector
from refab_common.errors import BadInput
from refab_jobfiles.condor.expressions import Term, parse

_LABELS = {"arch": "arch", "opsys": "os", "machine": "node", "glibc": "glibc", "glibcversion": "glibc"}
_ARCHITECTURES = {"intel": "i686", "arm64": "aarch64"}
_RELATIONS = {"==": "=", "=?=": "=", "!=": "!=", "=!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_PROVIDED = ("memory", "cpus", "disk", "gpus", "hasfiletransfer", "hasdocker", "hassingularity", "has_singularity")
"""What Refab sees to by the job's requests, and has no label for."""


def selectors_of(expression: str) -> tuple[list[str], list[str]]:
    """The selectors, and the conditions for which there is none."""
    selectors, others = [], []
    for term in _joined(parse(expression), "&&"):
        if selector := _selector(term):
            selectors.append(str(selector))
        elif term != Term("value", (True,)):
            try:
                others.append(str(term))
            except RecursionError:
                others.append("a very long condition")
    return selectors, others


def is_standard(selector: str) -> bool:
    """Whether every worker has the label."""
    return Selector.parse(selector).key in _LABELS.values()


def _joined(term: Term, sign: str) -> Iterator[Term]:
    reached = [term]
    while reached:
        if (term := reached.pop()).kind == sign:
            reached += reversed(term.parts)
        else:
            yield term


def _selector(term: Term) -> Selector | None:
    if term.kind == "||":
        ways = [_selector(way) for way in _joined(term, "||")]
        if (first := ways[0]) and all(way and way[:2] == (first.key, "=") for way in ways):
            return first._replace(values=tuple(value for way in ways if way for value in way.values))
        return None
    if term.kind in ("name", "!"):
        name = term.parts[0] if term.kind == "!" else term
        term = Term("==", (name, Term("value", (term.kind == "name",))))
    if term.kind not in _RELATIONS:
        return None
    relation, (name, value) = _RELATIONS[term.kind], term.parts
    if name.kind == "value":
        relation, name, value = _MIRRORED.get(relation, relation), value, name
    if (name.kind, value.kind) != ("name", "value"):
        return None
    attribute, wanted = name.parts[0].lower().removeprefix("target."), value.parts[0]
    if attribute in _PROVIDED or "." in attribute:
        return None
    key = _LABELS.get(attribute, attribute)
    if wanted is None or isinstance(wanted, bool):
        return Selector(key, "" if bool(wanted) == (relation == "=") else "!", ()) if "=" in relation else None
    text = _ARCHITECTURES.get(str(wanted).lower(), str(wanted).lower()) if key in ("arch", "os") else str(wanted)
    try:
        return None if "," in text else Selector.parse(f"{key}{relation}{text}")
    except BadInput:
        return None
