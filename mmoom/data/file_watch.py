"""See which files a sample's loading uses, and give it another in place of one of them."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
import sysconfig
import traceback
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable, Hashable, Iterator, Tuple

from mmoom.rollback.objects import is_users
from mmoom.utils.patching import patched

_STANDARD_LIBRARY = sysconfig.get_path('stdlib')
_MOST_FIELDS = 100
Line = Tuple[CodeType, int]


class GotFurther(BaseException):
    """Ends a load that has passed the failure, before it can cache what the other file held."""


class FileWatch:
    """A path is seen where it is opened, or else where a Python function takes it.

    places: for each text that may be a path, the calls that took it.
    opened: the paths that went to a function that is known to open them.
    progress: how many lines ran that come after those of the `failure`.
    """

    def __init__(self, failure: BaseException | None = None) -> None:
        self.places: dict[str, set[Hashable]] = defaultdict(set)
        self.opened: set[str] = set()
        self.progress = 0
        self._failure = failure
        self._failing_lines = {} if failure is None else dict(_in_the_pipeline(_frames_of(failure)))
        self._path = self._substitute = ''
        self._is_opened = False
        self._most_progress = sys.maxsize

    def replacing(self, path: str, substitute: str) -> FileWatch:
        """A watch for the same load with another file, which ends when it gets further."""
        other = FileWatch(self._failure)
        other._path, other._substitute = path, substitute
        other._is_opened, other._most_progress = path in self.opened, self.progress
        return other

    @contextmanager
    def applied(self) -> Iterator[None]:
        # OpenCV opens its files in C++.
        openers = [(builtins, 'open'), (io, 'open'), (Path, 'open')]
        if 'cv2' in sys.modules:
            openers += [(sys.modules['cv2'], name) for name in ('imread', 'VideoCapture')]
        self._outside = sys.exc_info()[1]
        with ExitStack() as self._undo:
            for owner, name in openers:
                self._undo.enter_context(patched(owner, name, self._opener(getattr(owner, name))))
            self._undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield

    def _opener(self, opener: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(opener, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            mode = str(args[1] if len(args) > 1 else kwargs.get('mode', 'r'))
            if args and isinstance(args[0], (str, Path)) and not set(mode) & set('wax+'):
                self.opened.add(os.fspath(args[0]))
                args = (self._seen(args[0], sys._getframe(), '', True), *args[1:])
            return opener(*args, **kwargs)

        return call

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        file = frame.f_code.co_filename
        is_standard = file.startswith((_STANDARD_LIBRARY, '<frozen')) and '-packages' not in file
        if is_standard or file == __file__:  # such as `exists`, which reads nothing
            return None
        arguments, swaps = frame.f_locals, not self._is_opened
        for name in [name for name in arguments if name not in frame.f_code.co_freevars]:
            value = arguments[name]
            if (seen := self._seen(value, frame, name, swaps)) is not value:
                arguments[name] = seen
            is_a_record = type(value) is dict and len(value) <= _MOST_FIELDS
            for key, item in list(value.items()) if is_a_record else ():
                if (seen := self._seen(item, frame, key, swaps)) is not item:
                    self._undo.callback(value.__setitem__, key, item)
                    value[key] = seen
        return self._on_line if frame.f_code in self._failing_lines else None

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        is_handling = sys.exc_info()[1] is not self._outside
        if event == 'line' and not is_handling:
            self.progress += frame.f_lineno > self._failing_lines[frame.f_code]
            if self.progress > self._most_progress:
                raise GotFurther
        return self._on_line

    def _seen(self, value: Any, frame: FrameType, name: Hashable, swaps: bool) -> Any:
        if not issubclass(type(value), (str, Path)):
            return value
        if not self._path:
            self.places[os.fspath(value)].add((name, *_calls_up_from(frame)))
        return type(value)(self._substitute) if swaps and os.fspath(value) == self._path else value


def _calls_up_from(frame: FrameType) -> Iterator[Line]:
    """As far as the test that started the load."""
    for caller, line in traceback.walk_stack(frame):
        if caller.f_globals.get('__name__') == 'mmoom.data.files':
            return
        yield caller.f_code, line


def lines_of(error: BaseException) -> tuple[list[Line], list[Line]]:
    """The lines that led to it: the dataset's own, and those in the library that raised it."""
    frames = _frames_of(error)
    own = len(frames)
    library = frames[-1][0] if frames and not is_users(frames[-1][0]) else None
    while own and frames[own - 1][0] == library != frames[0][0]:
        own -= 1
    return _in_the_pipeline(frames[:own]), [line for _, line in frames[own:]]


def _frames_of(error: BaseException) -> list[tuple[str, Line]]:
    lines = [(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return [one for one in zip(packages_of(error), lines) if one[0] != 'mmoom']


def _in_the_pipeline(frames: list[tuple[str, Line]]) -> list[Line]:
    """The way through other libraries depends on the file's bytes, or on the timing of threads."""
    return [
        line
        for package, line in frames
        if package == frames[0][0] or package.startswith('mm') or is_users(package)
    ]


def packages_of(error: BaseException) -> list[str]:
    frames = traceback.walk_tb(error.__traceback__)
    return [str(frame.f_globals.get('__name__')).partition('.')[0] for frame, _ in frames]
