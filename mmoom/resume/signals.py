"""Put off a signal's effect until the run is saved, but not beyond a deadline."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterator

from mmoom.resume.restarts import is_interactive, kill_children

_NAMES = ('SIGTERM', 'SIGHUP', 'SIGUSR1', 'SIGINT')
_STOPPING = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
# A launcher passes on the Ctrl-C that the terminal has also sent to its ranks.
_SECONDS_OF_AN_ECHO = 0.25
_SECONDS_TO_UNWIND = 2.0
_CLOSE = 0


class Interrupted(BaseException):
    """Ends work that needs no saving. It is not an Exception, so users' code doesn't catch it."""


class Signals:
    """`received` is the first signal's number, or 0. Only the main thread can get signals.

    before_forced_exit: called from another thread, with the signal's number.
    """

    def __init__(self, deadline: float, before_forced_exit: Callable[[int], None]) -> None:
        self.received = 0
        self.is_saving = False  # the deadline then waits, since the end is in sight
        self._deadline, self._before_forced_exit = deadline, before_forced_exit
        self._previous: dict[int, Any] = {}
        self._unanswered: list[int] = []
        self._interrupts = self._is_urgent = False
        if threading.current_thread() is not threading.main_thread():
            return
        # Python runs no handler inside a collective, but it writes the signal's number here.
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        self._other_listener = signal.set_wakeup_fd(self._writer.fileno())
        for number in _STOPPING:
            # nohup has a signal ignored. None is a handler in C, which couldn't be put back.
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        self._thread = threading.Thread(target=self._watch, name='mmoom signals', daemon=True)
        self._thread.start()
        _INSTALLED.append(self)

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """In here a signal raises `Interrupted`."""
        try:
            self._interrupts = True
            if self.received:
                raise Interrupted
            yield
        finally:
            self._interrupts = False

    def answer(self, number: int) -> BaseException:
        """Run the user's own handlers, and return the error that ends the run."""
        while self._unanswered:
            unanswered = self._unanswered.pop(0)
            own = self._previous[unanswered]
            if callable(own) and own is not signal.default_int_handler:
                with suppress(SystemExit):  # its status could be 0, as if the run had finished
                    own(unanswered, None)
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

    def close(self, has_failed: bool) -> None:
        """A signal that came after the last step takes its usual course."""
        if self not in _INSTALLED:
            return
        self._uninstall()
        self._writer.send(bytes([_CLOSE]))
        self._thread.join()
        self._reader.close()
        self._writer.close()
        if has_failed:
            self.answer(self.received)
        for number in self._unanswered:
            signal.raise_signal(number)

    def _uninstall(self) -> None:
        _INSTALLED.remove(self)
        if (later := signal.set_wakeup_fd(self._other_listener)) != self._writer.fileno():
            signal.set_wakeup_fd(later)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, previous)

    def _handle(self, number: int, frame: Any) -> None:
        if self not in _INSTALLED:  # a handler that was set after ours has passed it on
            if callable(self._previous[number]):
                self._previous[number](number, frame)
            return
        if self._is_urgent:
            raise KeyboardInterrupt
        self.received = self.received or number
        self._unanswered += [number] * (number not in self._unanswered)
        if self._interrupts:
            self._interrupts = False
            raise Interrupted

    def _watch(self) -> None:
        first, since, end = 0, 0.0, None
        while True:
            self._reader.settimeout(None if end is None else max(0.1, end - time.monotonic()))
            try:
                number = self._reader.recv(1)[0]
            except socket.timeout:
                if self._is_urgent or not self.is_saving:
                    self._force_exit(first)
                end = time.monotonic() + _SECONDS_TO_UNWIND
                continue
            if number == _CLOSE:
                return
            if self._other_listener >= 0:
                with suppress(OSError):
                    os.write(self._other_listener, bytes([number]))
            now = time.monotonic()
            if number not in self._previous or self._is_urgent:
                continue
            if not first:
                first, since, end = number, now, now + self._deadline
            elif number == signal.SIGINT and now - since > _SECONDS_OF_AN_ECHO:
                self._is_urgent, end = True, now + _SECONDS_TO_UNWIND
                os.kill(os.getpid(), number) if os.name == 'posix' else signal.raise_signal(number)
            if first == signal.SIGINT and is_interactive():  # the user's variables must survive
                end = None

    def _force_exit(self, number: int) -> None:
        """The stuck thread may hold a lock that logging needs."""
        last_words = threading.Thread(target=self._before_forced_exit, args=[number], daemon=True)
        last_words.start()
        last_words.join(_SECONDS_TO_UNWIND)
        kill_children()
        os._exit(128 + number)


def _uninstall_in_child() -> None:
    """A pool ends its processes with SIGTERM, and they must neither ignore it nor tell us."""
    for signals in _INSTALLED[::-1]:
        signals._uninstall()


_INSTALLED: list[Signals] = []
if hasattr(os, 'register_at_fork'):
    os.register_at_fork(after_in_child=_uninstall_in_child)
