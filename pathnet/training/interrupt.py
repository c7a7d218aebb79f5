"""Ctrl-C during a run: at once where that is safe, and otherwise after the step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


class Interrupted(KeyboardInterrupt):
    """Ctrl-C at a point where the run can be saved and resumed."""


class Interrupt:
    """Holds back the first Ctrl-C, except inside `allow`. A second one raises as usual.

    With `at_once=False`, the first only sets `pressed`. Ranks need that, to stop together.
    """

    def __init__(self, at_once: bool) -> None:
        self.pressed, self.at_once, self._raises = False, at_once, False

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Take over SIGINT, unless this is another thread or the program has its own handler."""
        in_main_thread = threading.current_thread() is threading.main_thread()
        if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, *_: object) -> None:
        self.pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if self._raises:
            raise KeyboardInterrupt

    def allow(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call a function that changes nothing that a checkpoint holds, and let Ctrl-C end it."""
        try:
            try:
                self._raises = self.at_once
                if not (self.pressed and self.at_once):
                    return function(*arguments)
            finally:
                self._raises = False
        except KeyboardInterrupt:
            self.pressed = True
        raise Interrupted
