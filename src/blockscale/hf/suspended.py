"""A function that stops at chosen calls within it, and leaves them to whoever started it."""

import queue
import threading
from collections.abc import Callable
from typing import Any

import torch


class _Closed(BaseException):
    """Unwinds the function, past any `except Exception` of a model's."""


class Suspended:
    """A coroutine for code that was not written as one.

    Its thread only keeps the stack: it runs while the caller waits, so results do not depend on
    timing. `function` gets `pause`, which hands over a value and returns what `resume` is given.
    """

    def __init__(self, function: Callable[[Callable[[Any], Any]], Any]) -> None:
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(function,), daemon=True)
        self._thread.start()

    def resume(self, answer: Any = None) -> Any:
        """Runs on, or starts, and returns the next pause's value or the function's result."""
        self._inbox.put(answer)
        value = self._outbox.get()
        if isinstance(value, BaseException):
            raise value
        return value

    def close(self) -> None:
        self._inbox.put(_Closed)
        self._thread.join()

    def _run(self, function: Callable[[Callable[[Any], Any]], Any]) -> None:
        try:
            self._wait()
            with torch.no_grad():  # each thread has its own mode
                self._outbox.put(function(self._pause))
        except _Closed:
            pass
        except BaseException as error:
            self._outbox.put(error)

    def _pause(self, value: Any) -> Any:
        self._outbox.put(value)
        return self._wait()

    def _wait(self) -> Any:
        if (answer := self._inbox.get()) is _Closed:
            raise _Closed
        return answer
