"""Lists and counts in sentences."""

from typing import Sequence


def listed(names: Sequence[str], most: int = 32) -> str:
    more = f' and {len(names) - most} more' if len(names) > most else ''
    return ', '.join(names[:most]) + more


def counted(number: int, noun: str) -> str:
    return f'{number:,} {noun}{"" if number == 1 else "s"}'
