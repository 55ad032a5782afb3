"""Find the few samples that make a batch fail, in few passes. It only decides which rows to run."""

from __future__ import annotations

import enum
from typing import Generator, NamedTuple, Sequence, Tuple, TypeVar

# Some losses fail on any sample that is alone, so a suspect is tried beside sound ones.
_COMPANIONS = 3
# If none of so many runs has passed, the fault isn't in a few samples.
_MOST_FAILURES = 24


class Result(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    NO_ROOM = enum.auto()
    UNCLEAR = enum.auto()  # something else went wrong


class Verdict(NamedTuple):
    """`culprits` has the rows with which each one failed. `sound` rows have passed."""

    culprits: dict[int, tuple[int, ...]]
    sound: list[int]


Answer = TypeVar('Answer')
Runs = Generator[Tuple[int, ...], Result, Answer]


class GroupTest:
    def __init__(self, size: int) -> None:
        self._size = size
        self._results: dict[tuple[int, ...], Result] = {}

    def runs(self, suspects: Sequence[int]) -> Runs[Verdict]:
        """Yields the rows to run next, and is sent how that went. `suspects` are only a hint."""
        candidates = list(suspects) if len(suspects) < self._size else []
        candidates += yield from self._narrowed(self._without(candidates))
        rest = self._without(candidates)
        if not rest:
            alone: dict[int, tuple[int, ...]] = {row: (row,) for row in candidates}
            have_all_failed = all(self._results.get(one) is Result.FAILED for one in alone.values())
            if have_all_failed or not any(map(self._has_passed, candidates)):
                return Verdict(alone if have_all_failed else {}, [])
            rest = list(filter(self._has_passed, candidates))[:1]
        culprits = {}
        for companions in (rest[:_COMPANIONS], rest) if candidates else ():
            if (yield from self._result(companions)) is Result.PASSED:
                for row in sorted(set(candidates) - set(rest)):
                    if (yield from self._result([row, *companions])) is Result.FAILED:
                        culprits[row] = tuple(sorted([row, *companions]))
                break
        return Verdict(culprits, self._without(list(culprits)))

    def _narrowed(self, rows: list[int]) -> Runs[list[int]]:
        """Those that are not shown to be sound."""
        results = self._results.values()
        if len(results) >= _MOST_FAILURES and Result.PASSED not in results:
            return rows
        if (result := (yield from self._result(rows))) is Result.PASSED:
            return []
        if len(rows) == 1:
            return rows
        found = yield from self._narrowed(rows[: len(rows) // 2])
        found = found + (yield from self._narrowed(rows[len(rows) // 2 :]))
        # A sample of another shape runs alone, and fails beside any other.
        is_odd_one_out = not found and result is Result.FAILED and len(rows) <= _COMPANIONS
        return rows if is_odd_one_out and len(rows) < self._size else found

    def _result(self, rows: Sequence[int]) -> Runs[Result]:
        key = tuple(sorted(rows))
        if key not in self._results:
            self._results[key] = yield key
        return self._results[key]

    def _has_passed(self, row: int) -> bool:
        return self._results.get((row,)) is Result.PASSED

    def _without(self, rows: Sequence[int]) -> list[int]:
        return [row for row in range(self._size) if row not in rows]
