"""Clean a text or log of any length, and split it into windows to search for phrases."""

from __future__ import annotations

import functools
import re
import string
from dataclasses import dataclass
from typing import Iterator, TextIO

BLOCK_CHARS = 2**18
# The text kept before a match, for its traceback, and after it, for its numbers.
CONTEXT_CHARS = 10_000

# Separate patterns, as `re` skips ahead quickly only when a pattern starts with a fixed character.
_COLOURS_AND_RANK_TAGS = [
    re.compile(r'\x1b\[[\d;?]{0,30}[A-Za-z]'),
    re.compile(r'\\(?:u001[bB]|x1[bB]|033)\[[\d;?]{0,30}[A-Za-z]'),
    re.compile(r'\^\[\[[\d;]{0,30}m'),
    re.compile(r'\[(?:rank|default)\d{1,6}\]:'),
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
_IGNORED_CHARACTERS = re.compile('[\x00-\x08\x0e-\x1f\x7f`*\u200b\ufeff\ufffd\u2500-\u257f]+')
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
# Many phrases contain these words and healthy logs don't, so one search can skip many phrases.
_KEYWORDS = (b'error', b'alloc', b'ofmemory', b'nan', b'finite', b'kill', b'assert', b'status_')


def squeeze(text: str) -> bytes:
    """Convert to lower case and remove white space, so that line wrapping doesn't matter."""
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
    keywords = [keyword for keyword in _KEYWORDS if keyword in squeeze(text)]
    needles = (*keywords, *sorted(map(squeeze, pieces), key=len, reverse=True))
    return Pattern(re.compile(regex + ending, re.IGNORECASE | re.DOTALL), needles)


@dataclass(frozen=True)
class Site:
    """Where in a window something was found."""

    text: str
    index: int

    @property
    def before(self) -> str:
        return self.text[max(0, self.index - CONTEXT_CHARS) : self.index]

    @property
    def after(self) -> str:
        return self.text[self.index : self.index + CONTEXT_CHARS]


class Window:
    """A match belongs to the window if it starts in `text[start:end]`. The rest is context."""

    def __init__(self, text: str, start: int, end: int) -> None:
        self.text, self.start, self.end = text, start, end
        self.has = functools.lru_cache(maxsize=None)(squeeze(text).__contains__)

    def find(self, pattern: Pattern) -> Iterator[re.Match[str]]:
        if not all(map(self.has, pattern.needles)):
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
    """Cut before a line break or a space if possible, to keep colour codes and prefixes whole."""
    rest = '\n'
    while block := stream.read(BLOCK_CHARS):
        block = rest + block
        cuts = (block.rfind(mark, -1000) for mark in '\n ')
        cut = next((cut for cut in cuts if cut >= 0), len(block))
        yield block[:cut]
        rest = block[cut:]
    yield rest


def _clean(text: str) -> str:
    # Notebooks and JSON logs write line breaks as escape sequences.
    text = _ESCAPED_BREAK.sub('\n', text.replace('\x00', ''))
    text = text.replace('\r', '\n').replace('\xa0', ' ')
    for pattern in _COLOURS_AND_RANK_TAGS:
        text = pattern.sub('', text)
    return _LINE_PREFIX.sub('\n', _IGNORED_CHARACTERS.sub('', text))
