"""A coroutine that `async with` takes too."""

from __future__ import annotations

from collections.abc import Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


class Entering(Coroutine[Any, Any, T], Generic[T]):
    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, Any, T]:
        return self._work.__await__()

    def send(self, value: Any) -> Any:
        return self._work.send(value)

    def throw(self, *details: Any) -> Any:
        return self._work.throw(*details)

    def close(self) -> None:
        self._work.close()

    async def __aenter__(self) -> T:
        self._entered = await self._work
        return await self._entered.__aenter__()

    async def __aexit__(self, *details: Any) -> None:
        await self._entered.__aexit__(*details)
