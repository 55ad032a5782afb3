"""Amounts of memory as people write them."""

from __future__ import annotations

import re

_PREFIXES = 'KMGTPE'
_AMOUNT = re.compile(rf'(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(i?)B?|B|bytes?)', re.IGNORECASE)


def parse_bytes(text: str) -> int:
    """Read '6GiB', '6 GB' or '512M'. GB is 1000**3 bytes; GiB and a bare G are 1024**3."""
    match = _AMOUNT.fullmatch(text.strip())
    if match is None:
        raise ValueError(f"{text!r} is not an amount of memory. Write it like '6GiB' or '1.5GB'.")
    number, prefix, binary = match.groups()
    if float(number) > 2**80:
        raise ValueError(f'{text[:20]!r}... is more memory than any machine has.')
    if prefix is None:
        return int(float(number))
    base = 1000 if not binary and match[0].upper().endswith('B') else 1024
    return int(float(number) * base ** (_PREFIXES.index(prefix.upper()) + 1))


def format_bytes(amount: float) -> str:
    if abs(amount) < 1024:
        return f'{amount:.0f} bytes'
    for prefix in _PREFIXES:
        amount /= 1024
        if abs(amount) < 1024 or prefix == _PREFIXES[-1]:
            break
    return f'{amount:.{1 if prefix in "KM" else 2}f} {prefix}iB'
