"""Chooses what a redacted export has in place of users' names, and of the shape ids that are derived from them."""

import hashlib
import re
import secrets
from collections.abc import Collection, Sequence
from itertools import pairwise

from refab_common.contracts.jobs import Shape

SUFFIXES_TRIED = 2000
"""This many nearly always include one that keeps five tied shapes in order. See `suffix_that_keeps_order`."""

_SHAPE_ID = re.compile(r"\b[0-9a-f]{12}\b")
_WORD = re.compile(r"(^[a-z0-9]+://|^/dev/null$|^[0-9a-f]{64}$|\{[a-z]+\}|\.(?:sif|sqsh|ya?ml|txt|tar|gz)$)|[^\W_]+")
"""A word of a path. The group matches the parts that stay, because they change how a job is treated."""


class Pseudonyms:
    """The replacements for one export. Users are numbered in the order of their names, so sorting gives one order."""

    def __init__(self, user_names: Collection[str]) -> None:
        digits = len(str(len(user_names)))
        self.users = {name: f"user-{number:0{digits}}" for number, name in enumerate(sorted(user_names), 1)}
        self.shape_ids: dict[str, str] = {}
        """The new id of each shape by its old one. A shape's id is a hash that covers its owner's name."""
        self._salt = secrets.token_bytes(16)
        any_user = "|".join(map(re.escape, sorted(user_names, key=len, reverse=True))) or "(?!)"
        self._user_in_sentence = re.compile(rf"(?<![\w-])(?:{any_user})(?![\w-])")
        self._user_in_id = re.compile(rf"(?<=@)(?:{any_user})$|(?<![\w-])(?:{any_user})(?=/[0-9a-f]{{64}})")

    def in_sentence(self, text: str) -> str:
        """Replaces every word that is a user's name."""
        return self._user_in_sentence.sub(lambda match: self.users[match[0]], text)

    def in_id(self, text: str) -> str:
        """Replaces shape ids, and the user in ids of the forms `NAME@USER` and `USER/DIGEST`."""
        text = self._user_in_id.sub(lambda match: self.users[match[0]], text)
        return _SHAPE_ID.sub(lambda match: self.shape_ids.get(match[0], match[0]), text)

    def in_owned_id(self, text: str, *, scramble_rest: bool = False) -> str:
        """Replaces the user in `USER/REST`."""
        owner, slash, rest = text.partition("/")
        if not (slash and owner in self.users):
            return self.in_id(text)
        return f"{self.users[owner]}/{self.scrambled(rest) if scramble_rest else rest}"

    def in_record_key(self, key: str) -> str:
        if _SHAPE_ID.fullmatch(key) and key not in self.shape_ids:
            return self._hash(key)[:12]  # A reader could otherwise test guesses at the owner against the id.
        return self.in_owned_id(key)

    def scrambled(self, text: str) -> str:
        """Hashes each word on its own, so that a path which a core builds from others still equals the recorded one."""
        return _WORD.sub(lambda match: match[1] or f"x{self._hash(match[0])[:5]}", text)

    def _hash(self, text: str) -> str:
        return hashlib.sha256(self._salt + text.encode()).hexdigest()


def suffix_that_keeps_order(ties: Sequence[Sequence[Shape]]) -> str:
    """Returns an ending for all pseudonyms, such as `-7`, with which the shapes of each tie keep their order.

    When shapes have the same priority and began to wait at the same moment, the accelerator's planner serves them in
    the order of their ids. An id is a hash that covers the owner, so new names shuffle that order, and a replay would
    then plan other loads than were recorded. A hash cannot be steered, so the only remedy is to try endings. The
    planner's rule must stay as it is, because existing exports were recorded under it.

    Each tie lists its shapes in their original order, with pseudonyms as their owners.
    """

    def keeps_order(suffix: str, tie: Sequence[Shape]) -> bool:
        return all(first < second for first, second in pairwise(_id_with_suffix(shape, suffix) for shape in tie))

    suffixes = ("", *(f"-{number}" for number in range(1, SUFFIXES_TRIED)))
    return next((suffix for suffix in suffixes if all(keeps_order(suffix, tie) for tie in ties)), "")


def _id_with_suffix(shape: Shape, suffix: str) -> str:
    fields = shape.model_dump()
    for owned in (fields, fields["image"]):
        if owned and owned["owner"]:
            owned["owner"] += suffix
    return Shape.model_validate(fields).id
