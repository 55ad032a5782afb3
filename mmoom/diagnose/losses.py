"""Read the losses in a log: from named fields, YOLO's progress bars and tables with a header."""

from __future__ import annotations

import re
from typing import Iterator, NamedTuple

from mmoom.diagnose.text import Pattern, Window, loose

# A terminal may break a number anywhere. The last part keeps the next line's date out of it.
_DIGITS = r'\d(?:\n?\d){0,60}'
_NUMBER = (
    rf'-?(?:(?:0|(?!0){_DIGITS})(?:\n?\.\n?{_DIGITS})?(?:\n?[eE]\n?[+-]?\n?\d\n?\d?)?(?![\w:/%-]|\.\d)'
    r'|(?i:n\n?a\n?n|i\n?n\n?f(?:inity)?)\b)'
)
# `loss_cls: 0.5`, `'loss': tensor(0.5` or `Loss 0.5`. A whole number after a space is no loss.
_FIELD = Pattern(
    re.compile(
        r'[Ll]\n?o\n?s\n?s([\w./\n]{0,30}?)\\?["\']?'
        rf'(?:\s{{0,9}}[:=]\s{{0,9}}(?:tensor\()?|[ ]{{1,9}}(?=-?(?:\d+\.|nan|inf)))({_NUMBER})'
    ),
    (b'loss',),
)
_START_OF_NAME_REVERSED = re.compile(
    r'[\w./]*(?: (?:niart|gniniart|lav|noitadilav|tset|tseb|nim|xam))?', re.I
)
_NOT_A_LOSS = re.compile(
    r'scal|weight|coef|gain|factor|lambda|time|(?<![a-z])(?:best|min|max)(?![a-z])|(?<=[a-z])loss[a-z]|[bg]loss'
)
# `3/100  2.1G  0.05  0.06  0.02  23  640`: the epoch, memory, losses, instances and image size.
_YOLO_ROW = Pattern(
    re.compile(rf'/[\d\n]{{1,7}}\s+[\d.\n]{{1,7}}G((?:\s+{_NUMBER}){{2,10}})'), (b'g',)
)
_HEADER = Pattern(re.compile(r'\n[^\n:=\[]{0,600}?(?i:loss)[^\n:=\[]{0,600}$', re.M), (b'loss',))
_COUNTER = re.compile('epochs?|steps?|iter(?:s|ations?)?', re.IGNORECASE)
_ROW = Pattern(re.compile(r'\n[ \t|"]*(?:\d|(?i:nan|inf)\b)[^\n]{1,2000}'), ())
_SEPARATORS = [
    re.compile(r'\s*[|;\t]\s*'),
    re.compile(r'\s*,\s*'),
    re.compile(r'\s\s+'),
    re.compile(' +'),
]


class Loss(NamedTuple):
    """`row` is where the field or the table's row starts in the window."""

    row: int
    name: str
    value: float
    is_in_a_table: bool = False


class LossReader:
    """Remembers a table's header from one window to the next."""

    def __init__(self) -> None:
        self._columns: list[str] = []
        self._separator = _SEPARATORS[0]

    def read(self, window: Window) -> list[Loss]:
        yolo = list(_yolo_rows(window))
        tables = yolo or list(self._table_rows(window))
        return sorted([*_fields(window), *tables], key=lambda loss: loss.row)

    def _table_rows(self, window: Window) -> Iterator[Loss]:
        headers = list(window.find(_HEADER))
        rows = list(window.find(_ROW)) if headers or self._columns else []
        for match in sorted([*headers, *rows], key=lambda match: match.start()):
            line = match[0].replace('"', '').strip(' \t\n|')
            if match.re is _HEADER.regex:
                self._read_header(line)
                continue
            cells = self._separator.split(line)
            if len(cells) != len(self._columns):  # a wide number leaves only one space
                cells = line.split()
            for name, cell in zip(self._columns, cells) if len(cells) == len(self._columns) else ():
                name, cell = name.lower(), cell.replace(',', '.')
                if 'loss' in name and not _NOT_A_LOSS.search(name) and re.fullmatch(_NUMBER, cell):
                    yield Loss(match.start(), name, float(cell), True)

    def _read_header(self, line: str) -> None:
        """A sentence about the loss is no header: it lacks a column that counts the rows."""
        separator = next((one for one in _SEPARATORS if one.search(line)), None)
        if separator and any(map(_COUNTER.fullmatch, columns := separator.split(line))):
            self._separator, self._columns = separator, columns


def _fields(window: Window) -> Iterator[Loss]:
    names: dict[tuple[str, str], str | None] = {}
    for match in window.find(_FIELD):
        start = match.start()
        prefix = _START_OF_NAME_REVERSED.match(window.text[max(0, start - 30) : start][::-1])
        key = prefix[0] if prefix else '', match[1]
        if key not in names:
            name = f'{key[0][::-1]}loss{key[1]}'.replace('\n', '').lower()
            names[key] = None if _NOT_A_LOSS.search(name) else name
        if known := names[key]:
            yield Loss(start, known, float(match[2].replace('\n', '')))


def _yolo_rows(window: Window) -> Iterator[Loss]:
    """They are often pasted without their header, and older headers don't say "loss"."""
    for match in window.find(_YOLO_ROW):
        # The image size has a colon after it, so it is no part of the match.
        *cells, _instances = re.findall(_NUMBER, match[1])
        for column, cell in enumerate(cells, 1):
            name = 'box_loss' if column == 1 < len(cells) else f'loss {column} of the table'
            yield Loss(match.start(), name, float(cell.replace('\n', '')), True)


def _non_finite_field(name: str) -> tuple[Pattern, ...]:
    """Match `loss_cls: nan` or `'loss': tensor(inf`, but not `best_loss`, which starts at inf."""
    field = rf'(?<!best[_ ])(?<!min[_ ])(?<!max[_ ]){loose(name)}[\w.\n]{{0,30}}["\']?\s*'
    separators = (':', '=', 'is', ':tensor(', '=tensor(')
    values = (start + number for start in separators for number in ('nan', '-nan', 'inf', '-inf'))
    return tuple(
        Pattern(
            re.compile(rf'{field}{loose(value)}\b', re.IGNORECASE),
            (value[-3:].encode(), name.encode(), value.encode()),
        )
        for value in values
    )


NON_FINITE_LOSS = _non_finite_field('loss')
NON_FINITE_NORM = _non_finite_field('grad_norm')
FINITE_LOSS = re.compile(r'[Ll]oss["\']?\s?[:=]\s*-?\d')
