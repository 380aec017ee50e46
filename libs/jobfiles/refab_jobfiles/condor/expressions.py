"""Parses and evaluates as much of HTCondor's ClassAd language as submit files use for numbers and requirements.

In that language, `=?=` and `=!=` are equality tests that also work on undefined values, and `a ?: b` is `a` unless that
is undefined. `MY.` before an attribute means the job's, and `TARGET.` the machine's.
"""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from refab_common.errors import BadInput
from refab_common.limits import check_count

MOST_TOKENS = 20_000
DEEPEST = 32
"""How many levels deep an expression may nest."""
MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "=?=": "=?="}
"""The comparison that holds once the two sides are swapped."""
_LARGEST_INTEGER = 2**63

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)|(?P<text>"(?:[^"\\]|\\.)*")"""
    r"|(?P<name>[A-Za-z_][\w.]*)|(?P<quoted>'[^']*')"
    r"|(?P<sign>=\?=|=!=|[=!<>]=|&&|\|\||<<|>>>?|[-+*/%<>!?:(){},\[\].;=&|^~]))"
)
_PRECEDENCE = [
    ("||",),
    ("&&",),
    ("|", "^", "&"),
    ("==", "!=", "=?=", "=!=", "is", "isnt"),
    ("<", "<=", ">", ">="),
    ("<<", ">>", ">>>"),
    ("+", "-"),
    ("*", "/", "%"),
]
_CONSTANTS = {"true": True, "false": False, "undefined": None}
_OPERATORS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "+": "add", "-": "sub", "*": "mul"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "int": lambda value: int(float(value)),
    "real": float,
    "string": lambda value: _text(value),
    "floor": math.floor,
    "ceiling": math.ceil,
    "round": lambda value: round(value),  # With a huge second argument, Python's own would take for ever.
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
    """A node of an expression's syntax tree."""

    kind: str
    """It is `value`, `name`, `call`, `list`, `record`, or an operator such as `&&`."""
    parts: tuple[Any, ...]

    def __str__(self) -> str:
        """Writes the expression again, for a warning."""
        match self.kind, self.parts:
            case "value", [str(text)]:
                return f'"{text}"'
            case "value" | "name", [value]:
                return "undefined" if value is None else str(value)
            case "[]", [container, index]:
                return f"{container}[{index}]"
            case "record", _:
                return "[...]"
            case "list", items:
                return f"{{{', '.join(map(str, items))}}}"
            case "call", [function, *arguments]:
                return f"{function}({', '.join(map(str, arguments))})"
            case _, [operand]:
                return f"{self.kind}{operand}"
        return f"({f' {self.kind} '.join(map(str, self.parts))})"


def operands(term: Term, sign: str) -> Iterator[Term]:
    """Yields the operands of a chain such as `a && b && c`. It uses no recursion, because a chain can be long."""
    pending = [term]
    while pending:
        term = pending.pop()
        if term.kind == sign:
            pending += reversed(term.parts)
        else:
            yield term


def has_names(term: Term) -> bool:
    return term.kind in ("name", "call") or any(isinstance(part, Term) and has_names(part) for part in term.parts)


def normal_text(term: Term) -> str:
    """Writes the term in lower case and without `MY.`, so that two spellings of one attribute are equal."""
    return str(term).lower().replace("my.", "")


class _Parser:
    """A recursive-descent parser for one expression. Its tokens are kept in reverse, so the next is the last."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens: list[tuple[str, str]] = []
        self._depth = 0
        position = 0
        end = len(text.rstrip())
        while position < end:
            check_count("parts in this expression", len(self.tokens) + 1, MOST_TOKENS, "shorten it")
            if not (match := _TOKEN.match(text, position)):
                raise self.syntax_error()
            self.tokens.append((match.lastgroup or "", match[0].strip()))
            position = match.end()
        self.tokens.reverse()

    def syntax_error(self) -> BadInput:
        return BadInput(f"{self.text!r} is not a valid expression")

    def take(self, *signs: str) -> str | None:
        """Consumes and returns the next token if it is one of these."""
        return self.tokens.pop()[1].lower() if self.tokens and self.tokens[-1][1].lower() in signs else None

    def expect(self, sign: str) -> None:
        if not self.take(sign):
            raise self.syntax_error()

    def nested(self, read: Callable[[], Term]) -> Term:
        if self._depth >= DEEPEST:
            raise BadInput(f"this expression nests too deeply, past the limit of {DEEPEST} levels; flatten it")
        self._depth += 1
        term = read()
        self._depth -= 1
        return term

    def expression(self) -> Term:
        term = self.binary(0)
        if not self.take("?"):
            return term
        if self.take(":"):
            return Term("?:", (term, self.nested(self.expression)))
        chosen = self.nested(self.expression)
        self.expect(":")
        return Term("call", ("ifThenElse", term, chosen, self.nested(self.expression)))

    def binary(self, level: int) -> Term:
        """Parses operators of this level of `_PRECEDENCE` or a higher one. Unary operators come after the last."""
        if level == len(_PRECEDENCE):
            sign = self.take("!", "-", "+", "~")
            return Term(sign, (self.nested(lambda: self.binary(level)),)) if sign else self.subscripted()
        term = self.binary(level + 1)
        while sign := self.take(*_PRECEDENCE[level]):
            term = Term({"is": "=?=", "isnt": "=!="}.get(sign, sign), (term, self.binary(level + 1)))
        return term

    def subscripted(self) -> Term:
        term = self.primary()
        while sign := self.take("[", "."):
            term = Term("[]", (term, self.nested(self.expression) if sign == "[" else Term("value", (self.name(),))))
            if sign == "[":
                self.expect("]")
        return term

    def name(self) -> str:
        if not self.tokens or self.tokens[-1][0] not in ("name", "quoted"):
            raise self.syntax_error()
        return self.tokens.pop()[1]

    def primary(self) -> Term:
        kind, word = self.tokens.pop() if self.tokens else ("", "")
        if kind == "number":
            return Term("value", (int(word) if word.isdecimal() and len(word) < 20 else float(word),))
        if kind == "text":
            return Term("value", (re.sub(r"\\(.)", r"\1", word[1:-1]),))
        if kind == "name" and self.take("("):
            return Term("call", (word, *self.comma_separated(")")))
        if kind == "name":
            return Term("value", (_CONSTANTS[word.lower()],)) if word.lower() in _CONSTANTS else Term("name", (word,))
        if kind == "quoted":
            return Term("[]", (Term("name", ("TARGET",)), Term("value", (word[1:-1],))))
        if word == "[":
            while not self.take("]"):
                self.name()
                self.expect("=")
                self.nested(self.expression)
                self.take(";")
            return Term("record", ())
        if word == "{":
            return Term("list", self.comma_separated("}"))
        if word != "(" or len(inner := self.comma_separated(")")) != 1:
            raise self.syntax_error()
        return inner[0]

    def comma_separated(self, end: str) -> tuple[Term, ...]:
        terms: list[Term] = []
        while not self.take(end):
            if terms:
                self.expect(",")
            terms.append(self.nested(self.expression))
        return tuple(terms)


def parse(text: str) -> Term:
    parser = _Parser(text)
    term = parser.expression()
    if parser.tokens:
        raise parser.syntax_error()
    return term


def evaluate(text: str, names: Mapping[str, Any] | None = None) -> Any:
    """Returns the expression's value, or None for undefined. Every attribute is undefined except those in `names`."""
    return value_of(parse(text), names or {})


def value_of(term: Term, names: Mapping[str, Any]) -> Any:
    try:
        value = _value(term, names)
        return None if isinstance(value, int) and abs(value) > _LARGEST_INTEGER else value
    except (TypeError, ValueError, ArithmeticError, KeyError, RecursionError):
        return None


def _value(term: Term, names: Mapping[str, Any]) -> Any:
    if term.kind == "value":
        return term.parts[0]
    if term.kind == "name":
        return names.get(term.parts[0].lower().removeprefix("my."))
    values = [_value(part, names) for part in (term.parts[1:] if term.kind == "call" else term.parts)]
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
            deciding = sign == "||"  # One operand with this value settles the result, even if the other is undefined.
            if deciding in (left, right):
                return deciding
            return None if None in values else not deciding
        case _ if None in values:
            return None
        case "[]", list(items), int(index):
            return items[index] if 0 <= index < len(items) else None
        case "!" | "-" | "+" as sign, value:
            return not value if sign == "!" else (-value if sign == "-" else value)
        case "/" | "%" as sign, left, right:
            exact = left / right if sign == "/" else math.fmod(left, right)
            return int(exact) if isinstance(left * right, int) else exact
        case "*", left, right if list in (type(left), type(right)):
            return None
        case sign, left, right if sign in _OPERATORS and isinstance(left, str) == isinstance(right, str):
            return getattr(operator, _OPERATORS[sign])(*(v.lower() if isinstance(v, str) else v for v in (left, right)))
        case function, *arguments:
            return _FUNCTIONS[function](*arguments)
    return None
