"""Sets of array indexes. They are kept as ranges, so that an array of a million jobs costs no more than one job."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from refab_common.errors import BadInput

MAX_INDEX = 2**31 - 1
MAX_RANGES = 10_000

_PART = re.compile(r"\s*([0-9]{1,10})(?:\s*-\s*([0-9]{1,10})(?::([0-9]{1,10}))?)?\s*")


@dataclass(frozen=True, slots=True)
class Indexes:
    """An immutable set of array indexes, with the usual set operators. Its text form is like `1,3,10-20`."""

    ranges: tuple[tuple[int, int], ...] = ()
    """They are sorted, neither overlap nor touch, and include both ends."""

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> Self:
        """Makes a set from ranges in any order, which may overlap."""
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def one(cls, index: int) -> Self:
        return cls(((index, index),))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads text such as `1-100`, `1,3,10-20` or `0-100:5`, where 5 is a step."""
        ranges: list[tuple[int, int]] = []
        for part in text.split(","):
            match = _PART.fullmatch(part)
            if not match:
                raise BadInput(f"{text!r} is not an array range; write it like 1-100, 1,3,10-20 or 0-100:5")
            first, last, step = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
            if not (first <= last <= MAX_INDEX and step):
                raise BadInput(f"array range {part.strip()!r} must count upwards, to at most {MAX_INDEX}")
            starts = range(first, last + 1, step) if step > 1 else range(first, first + 1)
            if len(ranges) + len(starts) > MAX_RANGES:
                raise BadInput(f"an array has at most {MAX_RANGES} separate ranges; use one range without a step")
            ranges += [(start, start if step > 1 else last) for start in starts]
        return cls.of(ranges)

    def take(self, count: int) -> tuple[Self, Self]:
        """Returns the lowest `count` indexes, and the rest."""
        for at, (first, last) in enumerate(self.ranges):
            if count <= last - first:
                head = ((first, first + count - 1),) if count else ()
                return type(self)(self.ranges[:at] + head), type(self)(((first + count, last), *self.ranges[at + 1 :]))
            count -= last - first + 1
        return self, type(self)()

    def __or__(self, other: Self) -> Self:
        return self.of(self.ranges + other.ranges)

    def __sub__(self, other: Self) -> Self:
        kept = []
        at = 0
        for first, last in self.ranges:
            while at < len(other.ranges) and other.ranges[at][0] <= last:
                cut_first, cut_last = other.ranges[at]
                if first < cut_first:
                    kept.append((first, cut_first - 1))
                first = max(first, cut_last + 1)
                if cut_last > last:
                    break
                at += 1
            if first <= last:
                kept.append((first, last))
        return type(self)(tuple(kept))

    def __and__(self, other: Self) -> Self:
        return self - (self - other)

    def __contains__(self, index: int) -> bool:
        return any(first <= index <= last for first, last in self.ranges)

    def __iter__(self) -> Iterator[int]:
        for first, last in self.ranges:
            yield from range(first, last + 1)

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self.ranges)
