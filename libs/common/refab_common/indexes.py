"""Sets of array indexes. They are kept as ranges, so that an array of a million jobs costs no more than one job."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import Self

from refab_common.errors import BadInput

MAX_INDEX = 2**31 - 1
MAX_RANGES = 10_000
FEWEST_WITH_STEP = 10
"""Fewer evenly spaced indexes than this are written one by one, and not as a range with a step."""

Ranges = tuple[tuple[int, int], ...]

_first = itemgetter(0)
_last = itemgetter(1)

_PART = re.compile(r"\s*([0-9]{1,10})(?:\s*-\s*([0-9]{1,10})(?::([0-9]{1,10}))?)?\s*")


@dataclass(frozen=True, slots=True)
class Indexes:
    """An immutable set of array indexes, with the usual set operators. Its text form is like `1,3,10-20`."""

    ranges: Ranges = ()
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
    @lru_cache(16)  # Each query about one job of an array needs the array's indexes.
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
        before, near, after = self._split_around(other)
        return type(self)(before + self.of(near + other.ranges).ranges + after)

    def __sub__(self, other: Self) -> Self:
        kept = []
        before, near, after = self._split_around(other)
        at = bisect_left(other.ranges, near[0][0], key=_last) if near else 0
        for first, last in near:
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
        return type(self)(before + tuple(kept) + after)

    def _split_around(self, other: Self) -> tuple[Ranges, Ranges, Ranges]:
        """The ranges before the other set, those that may touch it, and those after it.

        An operator visits only the middle part, so moving one job is quick even among thousands of ranges.
        """
        if len(self.ranges) < 2 or not other:
            return (), self.ranges, ()
        start = bisect_left(self.ranges, other.ranges[0][0] - 1, key=_last)
        end = bisect_right(self.ranges, other.ranges[-1][1] + 1, key=_first)
        return self.ranges[:start], self.ranges[start:end], self.ranges[end:]

    def __and__(self, other: Self) -> Self:
        fewer, more = (self, other) if len(self.ranges) < len(other.ranges) else (other, self)
        return fewer - (fewer - more)

    def __contains__(self, index: int) -> bool:
        at = bisect_left(self.ranges, index, key=_last)
        return at < len(self.ranges) and self.ranges[at][0] <= index

    def __iter__(self) -> Iterator[int]:
        for first, last in self.ranges:
            yield from range(first, last + 1)

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __str__(self) -> str:
        return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in self.ranges)

    def text_with_steps(self) -> str:
        """Like `str`, but writes a long run of evenly spaced indexes as one range, such as `0-4000:2`."""
        parts = []
        at = 0
        while at < len(self.ranges):
            run = self._evenly_spaced_from(at)
            if len(run) >= FEWEST_WITH_STEP:
                parts.append(f"{run[0]}-{run[-1]}:{run.step}")
                at += len(run)
            else:
                parts.append(str(type(self)(self.ranges[at : at + 1])))
                at += 1
        return ",".join(parts)

    def _evenly_spaced_from(self, at: int) -> range:
        """The single indexes that follow each other at equal distances, from the range at that position on."""
        if at + 1 == len(self.ranges):
            return range(0)
        start = following = self.ranges[at][0]
        step = self.ranges[at + 1][0] - start
        while at < len(self.ranges) and self.ranges[at] == (following, following):
            following += step
            at += 1
        return range(start, following, step)


class Positions:
    """Converts between an array's indexes and their positions, which count from 0. In `1,5-9`, index 6 has position 2.

    A list of jobs needs the position of each, so a conversion does not visit all the ranges.
    """

    def __init__(self, indexes: Indexes) -> None:
        self._ranges = indexes.ranges
        self._range_positions = list(accumulate((last - first + 1 for first, last in indexes.ranges), initial=0))

    @classmethod
    @lru_cache(16)
    def parse(cls, text: str) -> Self:
        return cls(Indexes.parse(text))

    def position_of(self, index: int) -> int:
        """An index that is not in the array gets the position of the next one that is."""
        at = bisect_left(self._ranges, index, key=_last)
        within_range = max(0, index - self._ranges[at][0]) if at < len(self._ranges) else 0
        return self._range_positions[at] + within_range

    def index_at(self, position: int) -> int:
        at = bisect_right(self._range_positions, position) - 1
        return self._ranges[at][0] + position - self._range_positions[at]
