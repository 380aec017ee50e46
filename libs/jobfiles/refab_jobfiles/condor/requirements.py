"""Turns the simple parts of a submit file's `requirements` into selectors on node labels."""

import re

from refab_common.contracts.matching import GPU_CAPABILITY, GPU_CUDA, GPU_DRIVER, GPU_LABELS, GPU_MEMORY, Selector
from refab_common.errors import BadInput
from refab_jobfiles.condor.expressions import MIRRORED, Term, operands, parse

_LABELS = {"arch": "arch", "opsys": "os", "machine": "node", "glibc": "glibc", "glibcversion": "glibc"}
"""Refab's label for each of HTCondor's attributes of a machine."""
_GPU_LABELS = {
    "capability": GPU_CAPABILITY,
    "globalmemorymb": GPU_MEMORY,
    "driverversion": GPU_CUDA,  # HTCondor's DriverVersion is a version of CUDA, such as 12.4.
    "maxsupportedversion": GPU_CUDA,
    "nvidiadriver": GPU_DRIVER,
}
"""The same for the properties of a GPU. As attributes of a machine, they begin with `CUDA` or `GPUs_`."""
GPU_BOUNDS = {
    "gpus_minimum_capability": (GPU_CAPABILITY, ">="),
    "gpus_maximum_capability": (GPU_CAPABILITY, "<="),
    "gpus_minimum_runtime": (GPU_CUDA, ">="),
}
"""The label and the relation that each of these keys of a submit file stands for."""
_ARCHITECTURES = {"intel": "i686", "arm64": "aarch64"}
_RELATIONS = {"==": "=", "=?=": "=", "!=": "!=", "=!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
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


def selectors_of(expression: str, of_gpus: bool = False) -> tuple[list[str], list[str]]:
    """Returns the selectors, and the text of each condition that cannot be one. `of_gpus` is for `require_gpus`."""
    selectors, others = [], []
    for term in operands(parse(expression), "&&"):
        if selector := _selector(term, of_gpus):
            selectors.append(str(selector))
        elif term != Term("value", (True,)):
            try:
                others.append(str(term))
            except RecursionError:
                others.append("a very long condition")
    return selectors, others


def required_of_gpus(expression: str) -> list[str]:
    """Reads `require_gpus`. No condition may be dropped, since the job could then get a GPU that it has ruled out."""
    selectors, others = selectors_of(expression, of_gpus=True)
    if others:
        raise BadInput(
            f"Refab cannot choose a GPU by {others[0]}. It compares Capability, GlobalMemoryMb, DriverVersion, "
            "MaxSupportedVersion and NvidiaDriver with numbers, and --gpu-model chooses by name"
        )
    return selectors


def is_standard(selector: str) -> bool:
    """Says whether the selector tests a label that workers set by themselves."""
    return Selector.parse(selector).key in (*_LABELS.values(), *GPU_LABELS)


def gpu_selector(label: str, relation: str, wanted: object) -> Selector:
    """Writes the value as the label has it. For example, 8 becomes 8.0, and the CUDA version 12040 becomes 12.4."""
    text = str(wanted).strip()
    if label in (GPU_CAPABILITY, GPU_CUDA) and text.isdecimal() and len(text) < 9:
        number = int(text)
        text = f"{number // 1000}.{number % 1000 // 10}" if number >= 1000 else f"{number}.0"
    elif label == GPU_MEMORY:
        text = text.removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,18}(\.[0-9]{1,18}){0,3}", text):
        raise BadInput(f"{text[:80]!r} is not a number such as 8.6")
    return Selector.parse(f"{label}{relation}{text}")


def _selector(term: Term, of_gpus: bool) -> Selector | None:
    """Returns the selector that means the same as the condition, if there is one."""
    if term.kind == "||":  # Only alternatives for one attribute, as in `Machine == "a" || Machine == "b"`.
        alternatives = [_selector(alternative, of_gpus) for alternative in operands(term, "||")]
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
        relation = MIRRORED.get(relation, relation)
        name, value = value, name
    if (name.kind, value.kind) != ("name", "value"):
        return None
    attribute = name.parts[0].lower().removeprefix("target.")
    wanted = value.parts[0]
    if of_gpus or attribute.startswith(("cuda", "gpus_")):
        if label := _GPU_LABELS.get(attribute.removeprefix("cuda").removeprefix("gpus_")):
            try:
                return gpu_selector(label, relation, wanted)
            except BadInput:
                return None
        if of_gpus:
            return None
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
