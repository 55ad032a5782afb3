"""Put off a signal's effect until the run is saved, but not beyond a deadline."""

from __future__ import annotations

import _thread
import inspect
import math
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

    bytes_being_written: while it grows, the deadline starts again, since a save is on its way.
    before_forced_exit: called from another thread, with the signal's number.
    """

    def __init__(
        self,
        deadline: float,
        bytes_being_written: Callable[[], int],
        before_forced_exit: Callable[[int], None],
    ) -> None:
        self.received = 0
        self._deadline, self._bytes_being_written = deadline, bytes_being_written
        self._before_forced_exit = before_forced_exit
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
                    own(unanswered, inspect.currentframe())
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
        since, end, written = None, math.inf, 0
        while (number := self._next_signal(is_patient=end == math.inf)) != _CLOSE:
            now = time.monotonic()
            if number in self._previous and since is None:
                self.received = self.received or number  # a later handler may have replaced ours
                since, end, written = now, now + self._deadline, self._bytes_being_written()
            elif number == signal.SIGINT and not self._is_urgent:
                if since is not None and now - since > _SECONDS_OF_AN_ECHO:
                    self._is_urgent, end = True, now + _SECONDS_TO_UNWIND
                    _thread.interrupt_main() if os.name == 'nt' else os.kill(os.getpid(), number)
            elif since is not None and not self._is_urgent:
                before, written = written, self._bytes_being_written()
                end = now + self._deadline if written > before else end
            if self.received == signal.SIGINT and is_interactive():
                end = math.inf  # the user's variables must survive
            if now > end:
                self._force_exit(self.received)

    def _next_signal(self, is_patient: bool) -> int | None:
        self._reader.settimeout(None if is_patient else _SECONDS_OF_AN_ECHO)
        try:
            data = self._reader.recv(1)
        except socket.timeout:
            return None
        if self._other_listener >= 0 and data[0] != _CLOSE:  # such as asyncio's loop
            with suppress(OSError):
                os.write(self._other_listener, data)
        return data[0]

    def _force_exit(self, number: int) -> None:
        """The stuck thread may hold a lock that logging needs."""
        last_words = threading.Thread(target=self._before_forced_exit, args=[number], daemon=True)
        last_words.start()
        last_words.join(_SECONDS_TO_UNWIND)
        kill_children()
        os._exit(128 + number)


def _before_fork() -> None:
    """Python forgets a signal that reaches a child while that still has our handler."""
    _FORKING.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPING) if _INSTALLED else None


def _after_fork() -> None:
    if _FORKING.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _FORKING.mask)


def _after_fork_in_child() -> None:
    """A pool ends its processes with SIGTERM, and they must neither ignore it nor tell us."""
    for signals in _INSTALLED[::-1]:
        signals._uninstall()
    _after_fork()


_INSTALLED: list[Signals] = []
_FORKING = threading.local()
if hasattr(os, 'register_at_fork'):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
