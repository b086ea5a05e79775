"""Holds back Ctrl-C, and the other signals that stop programs, while a change is half made."""

import _signal  # `signal` wraps these calls in enums, which takes seven times as long.
import signal
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
STOPPING = [int(getattr(signal, n)) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


class uninterrupted:
    """A block at whose end the handlers of the signals that came during it are run."""

    __slots__ = ("arrived", "handlers")

    def __enter__(self) -> None:
        self.handlers: list[tuple[int, Any]] = []
        self.arrived: list[int] | None = []
        try:
            for number in STOPPING:
                handler = _signal.getsignal(number)
                if callable(handler) and type(handler) is not uninterrupted:
                    self.handlers.append((number, handler))
                    _signal.signal(number, self)
        except ValueError:  # Not the main thread, which is the only one that handlers run in.
            self.handlers.clear()
        except BaseException:
            self.__exit__()
            raise

    def __call__(self, number: int, frame: Any) -> None:
        if self.arrived is None:  # Another signal's handler cut `__exit__` short.
            _signal.signal(number, handler := dict(self.handlers)[number])
            handler(number, frame)
        else:
            self.arrived.append(number)

    def __exit__(self, *_: object) -> None:
        arrived, self.arrived = self.arrived, None
        for number, handler in self.handlers:
            _signal.signal(number, handler)
        for number in arrived or ():
            signal.raise_signal(number)


def whole(function: Function) -> Function:
    """Make a function run `uninterrupted`."""

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with uninterrupted():
            return function(*args, **kwargs)

    return cast(Function, wrapper)
