"""Subscriptions, so that several parts can hear of one event without knowing of each other."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Generic, ParamSpec

from fabric_kernel.config.log import log

P = ParamSpec("P")
Unsubscribe = Callable[[], object]


class Event(Generic[P]):
    """Calls its subscribers at once, oldest first. One that fails is logged, and the rest still run."""

    def __init__(self) -> None:
        self._subscribers: dict[object, Callable[P, object]] = {}

    def subscribe(self, subscriber: Callable[P, object]) -> Unsubscribe:
        self._subscribers[key := object()] = subscriber
        return lambda: self._subscribers.pop(key, None)

    def emit(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        for subscriber in list(self._subscribers.values()):
            try:
                subscriber(*arguments, **keywords)
            except Exception:
                log.exception("A subscriber failed")


class AwaitedEvent(Generic[P]):
    """Awaits its subscribers one after another. The first failure is raised to whoever emitted the event."""

    def __init__(self) -> None:
        self._subscribers: dict[object, Callable[P, Awaitable[object]]] = {}

    def subscribe(self, subscriber: Callable[P, Awaitable[object]]) -> Unsubscribe:
        self._subscribers[key := object()] = subscriber
        return lambda: self._subscribers.pop(key, None)

    async def emit(self, *arguments: P.args, **keywords: P.kwargs) -> None:
        for subscriber in list(self._subscribers.values()):
            await subscriber(*arguments, **keywords)
