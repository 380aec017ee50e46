"""As much of the ClassAd language as submit files use to compute a number or to choose machines."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from refab_common.errors import BadInput
from refab_common.limits import check_count

MOST_TOKENS = 20_000
DEEPEST = 32
_LARGEST_INTEGER = 2**63

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<text>"(?:[^"\\]|\\.)*")"""
    r"|(?P<name>[A-Za-z_][\w.]*)|(?P<quoted>'[^']*')"
    r"|(?P<sign>=\?=|=!=|[=!<>]=|&&|\|\||<<|>>>?|[-+*/%<>!?:(){},\[\].;=&|^~]))"
)
_LEVELS = [
    ("||",),
    ("&&",),
    ("|", "^", "&"),
    ("==", "!=", "=?=", "=!=", "is", "isnt"),
    ("<", "<=", ">", ">="),
    ("<<", ">>", ">>>"),
    ("+", "-"),
    ("*", "/", "%"),
]
_WORDS = {"true": True, "false": False, "undefined": None}
_ORDERS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "+": "add", "-": "sub", "*": "mul"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": lambda value: int(float(value)),
    "real": float,
    "string": lambda value: _text(value),
    "floor": math.floor,
    "ceiling": math.ceil,
    "round": lambda value: round(value),
    "pow": lambda base, power: type(base + power)(math.pow(base, power)),
    "strcat": lambda *parts: "".join(map(_text, parts)),
    "max": lambda values: max((value for value in values if value is not None), default=None),
    "min": lambda values: min((value for value in values if value is not None), default=None),
}


def _text(value: object) -> str:
    if isinstance(value, list):
        raise TypeError
    return str(value)


class Term(NamedTuple):
    kind: str
    """`value`, `name`, `call`, `list`, `record`, or an operator."""
    parts: tuple[Any, ...]

    def __str__(self) -> str:
        if self.kind == "value":
            return (
                f'"{self.parts[0]}"'
                if isinstance(self.parts[0], str)
                else str(self.parts[0]).replace("None", "undefined")
            )
        if self.kind == "[]":
            return f"{self.parts[0]}[{self.parts[1]}]"
        if self.kind == "record":
            return "[...]"
        if self.kind in ("name", "call", "list"):
            inner = ", ".join(map(str, self.parts[self.kind != "list" :]))
            return f"{{{inner}}}" if self.kind == "list" else self.parts[0] + f"({inner})" * (self.kind == "call")
        return (
            f"{self.kind}{self.parts[0]}"
            if len(self.parts) == 1
            else f"({f' {self.kind} '.join(map(str, self.parts))})"
        )


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.tokens, at = text, list[tuple[str, str]](), 0
        self._depth, end = 0, len(text.rstrip())
        while at < end:
            check_count("parts in this expression", len(self.tokens) + 1, MOST_TOKENS, "shorten it")
            if not (match := _TOKEN.match(text, at)):
                raise self.broken()
            self.tokens.append((match.lastgroup or "", match[0].strip()))
            at = match.end()
        self.tokens.reverse()

    def broken(self) -> BadInput:
        return BadInput(f"{self.text!r} is not a valid expression")

    def take(self, *signs: str) -> str | None:
        return self.tokens.pop()[1].lower() if self.tokens and self.tokens[-1][1].lower() in signs else None

    def need(self, sign: str) -> None:
        if not self.take(sign):
            raise self.broken()

    def within(self, read: Callable[[], Term]) -> Term:
        if self._depth >= DEEPEST:
            raise BadInput(f"this expression nests too deeply, past the limit of {DEEPEST} levels; flatten it")
        self._depth += 1
        term = read()
        self._depth -= 1
        return term

    def whole(self) -> Term:
        term = self.binary(0)
        if not self.take("?"):
            return term
        if self.take(":"):
            return Term("?:", (term, self.within(self.whole)))
        chosen = self.within(self.whole)
        self.need(":")
        return Term("call", ("ifThenElse", term, chosen, self.within(self.whole)))

    def binary(self, level: int) -> Term:
        if level == len(_LEVELS):
            sign = self.take("!", "-", "+", "~")
            return Term(sign, (self.within(lambda: self.binary(level)),)) if sign else self.subscripted()
        term = self.binary(level + 1)
        while sign := self.take(*_LEVELS[level]):
            term = Term({"is": "=?=", "isnt": "=!="}.get(sign, sign), (term, self.binary(level + 1)))
        return term

    def subscripted(self) -> Term:
        term = self.single()
        while sign := self.take("[", "."):
            term = Term("[]", (term, self.within(self.whole) if sign == "[" else Term("value", (self.name(),))))
            if sign == "[":
                self.need("]")
        return term

    def name(self) -> str:
        if not self.tokens or self.tokens[-1][0] not in ("name", "quoted"):
            raise self.broken()
        return self.tokens.pop()[1]

    def single(self) -> Term:
        kind, word = self.tokens.pop() if self.tokens else ("", "")
        if kind == "number":
            return Term("value", (int(word) if word.isdecimal() and len(word) < 20 else float(word),))
        if kind == "text":
            return Term("value", (re.sub(r"\\(.)", r"\1", word[1:-1]),))
        if kind == "name" and self.take("("):
            return Term("call", (word, *self.listed(")")))
        if kind == "name":
            return Term("value", (_WORDS[word.lower()],)) if word.lower() in _WORDS else Term("name", (word,))
        if kind == "quoted":
            return Term("[]", (Term("name", ("TARGET",)), Term("value", (word[1:-1],))))
        if word == "[":
            while not self.take("]"):
                self.name()
                self.need("=")
                self.within(self.whole)
                self.take(";")
            return Term("record", ())
        if word == "{":
            return Term("list", self.listed("}"))
        if word != "(" or len(inner := self.listed(")")) != 1:
            raise self.broken()
        return inner[0]

    def listed(self, end: str) -> tuple[Term, ...]:
        terms: list[Term] = []
        while not self.take(end):
            if terms:
                self.need(",")
            terms.append(self.within(self.whole))
        return tuple(terms)


def parse(text: str) -> Term:
    parser = _Parser(text)
    term = parser.whole()
    if parser.tokens:
        raise parser.broken()
    return term


def evaluate(text: str, names: Mapping[str, Any] | None = None) -> Any:
    """None stands for undefined, which is what all attributes are but `names`."""
    term = parse(text)
    try:
        value = _value(term, names or {})
        return None if isinstance(value, int) and abs(value) > _LARGEST_INTEGER else value
    except (TypeError, ValueError, ArithmeticError, KeyError, RecursionError):
        return None


def _value(term: Term, names: Mapping[str, Any]) -> Any:
    if term.kind == "value":
        return term.parts[0]
    if term.kind == "name":
        return names.get(term.parts[0].lower().removeprefix("my."))
    values = [_value(part, names) for part in term.parts[term.kind == "call" :]]
    operation: list[Any] = [term.parts[0].lower() if term.kind == "call" else term.kind, *values]
    match operation:
        case "list", *items:
            return items
        case "ifthenelse", condition, chosen, other:
            return None if condition is None else chosen if condition else other
        case "isundefined", value:
            return value is None
        case "?:", first, second:
            return second if first is None else first
        case "=?=" | "=!=" as sign, left, right:
            return (left == right) == (sign == "=?=")
        case "&&" | "||" as sign, left, right:
            decides = sign == "||"
            return decides if decides in (left, right) else None if None in values else not decides
        case _ if None in values:
            return None
        case "[]", list(items), int(index):
            return items[index] if 0 <= index < len(items) else None
        case "!" | "-" | "+" as sign, value:
            return not value if sign == "!" else -value if sign == "-" else value
        case "/" | "%" as sign, left, right:
            exact = left / right if sign == "/" else math.fmod(left, right)
            return int(exact) if isinstance(left * right, int) else exact
        case "*", left, right if list in (type(left), type(right)):
            return None
        case sign, left, right if sign in _ORDERS and isinstance(left, str) == isinstance(right, str):
            return getattr(operator, _ORDERS[sign])(*(v.lower() if isinstance(v, str) else v for v in (left, right)))
        case function, *arguments:
            return _FUNCTIONS[function](*arguments)
    return None
