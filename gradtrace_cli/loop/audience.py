"""Passes each event on to the subscribers that want it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from gradtrace_cli.loop.events import NOTHING, Around, LoopSubscriber

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

_EVENTS = [event for name, event in vars(LoopSubscriber).items() if callable(event) and not name.startswith("_")]


class Shield(Protocol):
    """A decorator that keeps torch.compile out of a function and all that it calls, where there is a need."""

    def __call__(self, function: F, /) -> F: ...


class Audience:
    """The present subscribers, in the order in which they came."""

    def __init__(self) -> None:
        # A tuple is replaced and never changed, since a subscriber may leave while an event is being told.
        self.listeners: dict[object, tuple[Callable[..., Any], ...]] = dict.fromkeys(_EVENTS, ())

    def add(self, subscriber: LoopSubscriber) -> None:
        for event, method in _overrides_of(subscriber):
            self.listeners[event] += (method,)

    def remove(self, subscriber: LoopSubscriber) -> None:
        for event, method in _overrides_of(subscriber):
            self.listeners[event] = tuple(listener for listener in self.listeners[event] if listener != method)

    def tell(self, event: Callable[Concatenate[LoopSubscriber, P], None], *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self.listeners[event]:
            listener(*args, **kwargs)

    def around(
        self, event: Callable[Concatenate[LoopSubscriber, P], Around], *args: P.args, **kwargs: P.kwargs
    ) -> Around:
        """The contexts of all subscribers as one."""
        listeners = self.listeners[event]
        if len(listeners) == 1:  # the usual case, and it comes at every step
            only: Around = listeners[0](*args, **kwargs)
            return only
        contexts = [context for listener in listeners if (context := listener(*args, **kwargs)) is not NOTHING]
        return _nested(contexts) if contexts else NOTHING


def _overrides_of(subscriber: LoopSubscriber) -> list[tuple[object, Callable[..., Any]]]:
    kind: type = type(subscriber)
    return [(event, getattr(subscriber, event.__name__)) for event in _events_wanted_by(kind)]


@cache
def _events_wanted_by(kind: type) -> list[Callable[..., Any]]:
    return [event for event in _EVENTS if getattr(kind, event.__name__) is not event]


@contextmanager
def _nested(contexts: list[Around]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
