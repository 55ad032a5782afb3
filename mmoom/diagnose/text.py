"""Pasted text and logs of any length, as cleaned windows that can be searched for phrases."""

from __future__ import annotations

import re
import string
from dataclasses import dataclass
from typing import Iterator, TextIO

BLOCK_CHARS = 2**18
# How far a match may look behind itself, for its traceback, and ahead, for its figures.
CONTEXT_CHARS = 6000

# Separate patterns, as `re` skips ahead quickly only when a pattern starts with a fixed character.
_DECORATION = [
    re.compile(pattern)
    for pattern in (
        r'\x1b\[[\d;?]{0,30}[A-Za-z]',
        r'\\(?:u001[bB]|x1[bB]|033)\[[\d;?]{0,30}[A-Za-z]',
        r'\^\[\[[\d;]{0,30}m',
        r'\[(?:rank|default)\d{1,6}\]:',
    )
]
_ESCAPED_BREAK = re.compile(r'\\(?:r\\)?n')
_LINE_PREFIX = re.compile(
    r"""\n(?:[ \t]{0,40}(?:
        >+(?=\s) | \#(?=\s) | E(?=[ ]{3})                       # a quotation, a comment, pytest
      | \d{1,5}:(?=\s) | \[\d+,\d+\]<std(?:err|out)>:           # srun, mpirun
      | \(\w+[ ]pid=\d+[^)\n]{0,40}\) | [\w.-]{1,40}[ ]+\|(?=\s)  # Ray, Docker Compose
      | \[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[.,\d]{0,10}Z?\]?   # a log collector's time
    )){1,4}""",
    re.VERBOSE,
)
# Control characters include the device number, which torch 2.3 prints as a raw byte.
_NOISE = re.compile('[\x00-\x08\x0e-\x1f\x7f`*\u200b\ufeff\ufffd\u2500-\u257f]+')
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# Words that many phrases share and healthy logs lack: one search rules all those phrases out.
_STEMS = (b'error', b'alloc', b'ofmemory', b'nan', b'finite', b'kill', b'assert', b'status_')


def squeeze(text: str) -> bytes:
    """Lower case with no white space, which is the same however the text was wrapped."""
    return text.encode(errors='replace').translate(_LOWER, string.whitespace.encode())


def quote(text: str, limit: int = 160) -> str:
    """The first line, made safe to print."""
    line = ''.join(filter(str.isprintable, ' '.join(text.split('\n', 1)[0].split())))
    return line if len(line) <= limit else f'{line[:limit]}...'


def loose(literal: str) -> str:
    """A regular expression for `literal` that allows a line break anywhere, even in a word."""
    return r'\s*'.join(re.escape(letter) for letter in literal if letter != ' ')


@dataclass(frozen=True)
class Pattern:
    """The slow `regex` runs only on a window whose squeezed text has all the `needles`."""

    regex: re.Pattern[str]
    needles: tuple[bytes, ...]


def phrase(text: str) -> Pattern:
    """Match `text` in any case and wrapping. ' ... ' stands for up to 200 characters."""
    pieces = text.split(' ... ')
    regex = '.{0,200}?'.join(map(loose, pieces))
    # 'loss is inf' must not match 'loss is informative', nor 'signal 9' 'signal 90'.
    ending = r'(?![^\W_])' if text.lower().endswith(('nan', 'inf', *string.digits)) else ''
    stems = [stem for stem in _STEMS if stem in squeeze(text)]
    needles = (*stems, *sorted(map(squeeze, pieces), key=len, reverse=True))
    return Pattern(re.compile(regex + ending, re.IGNORECASE | re.DOTALL), needles)


class Window:
    """Matches that start in `text[start:end]` are this window's. The rest is their context."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self.text, self.start, self.end = text, start, end
        self._squeezed = squeeze(text)
        self._has: dict[bytes, bool] = {}

    def find(self, pattern: Pattern) -> Iterator[re.Match[str]]:
        for needle in pattern.needles:
            if needle not in self._has:
                self._has[needle] = needle in self._squeezed
            if not self._has[needle]:
                return
        for match in pattern.regex.finditer(self.text, self.start):
            if match.start() >= self.end:
                return
            yield match


def windows(stream: TextIO) -> Iterator[Window]:
    text, start = '', 0
    for block in _blocks(stream):
        text += _clean(block)
        end = len(text) - CONTEXT_CHARS
        if end > start + CONTEXT_CHARS:
            yield Window(text, start, end)
            text, start = text[end - CONTEXT_CHARS :], CONTEXT_CHARS
    yield Window(text, start, len(text))


def _blocks(stream: TextIO) -> Iterator[str]:
    """Cut before a line break or a space where there is one, to keep decorations whole."""
    rest = '\n'
    while block := stream.read(BLOCK_CHARS):
        block = rest + block
        cuts = (block.rfind(mark, -1000) for mark in '\n ')
        cut = next((cut for cut in cuts if cut >= 0), len(block))
        yield block[:cut]
        rest = block[cut:]
    yield rest


def _clean(text: str) -> str:
    # Notebooks and JSON logs spell their line breaks out.
    text = _ESCAPED_BREAK.sub('\n', text.replace('\x00', ''))
    text = text.replace('\r', '\n').replace('\xa0', ' ')
    for decoration in _DECORATION:
        text = decoration.sub('', text)
    return _LINE_PREFIX.sub('\n', _NOISE.sub('', text))
