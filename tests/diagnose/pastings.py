"""The ways in which a text changes on its way from a terminal to `mmoom explain`."""

import json
import textwrap

from tests.diagnose.cases import progress


def each_line(change):
    return lambda message: '\n'.join(change(line) for line in message.split('\n'))


def wrapped(width):
    return each_line(lambda line: textwrap.fill(line, width, break_long_words=False))


def cut_every(width):
    return each_line(
        lambda line: '\n'.join(line[i : i + width] for i in range(0, len(line), width))
    )


def prefixed(prefix):
    return lambda message: textwrap.indent(wrapped(60)(message), prefix)


PASTINGS = {
    'as-is': str,
    'crlf': lambda message: message.replace('\n', '\r\n'),
    'one-line': lambda message: ' '.join(message.split()),
    'wrapped': wrapped(40),
    'cut-by-a-terminal': cut_every(80),
    'cut-by-a-narrow-terminal': cut_every(47),
    'coloured-words': lambda message: message.replace(' ', '\x1b[0m \x1b[1;31m'),
    'rank-prefix': prefixed('[rank12]: '),
    'srun-prefix': prefixed(' 3: '),
    'quoted': prefixed('> '),
    'time-prefix': prefixed('2025-03-01T09:00:00.1234567Z '),
    'compose-prefix': prefixed('trainer-1  | '),
    'boxed': prefixed('│ '),
    'no-break-spaces': lambda message: message.replace(' ', '\xa0'),
    'json-string': lambda message: json.dumps({'log': message}, ensure_ascii=False),
    'inside-a-log': lambda message: progress(1) * 100 + message + '\nDone.\n' * 2000,
}
