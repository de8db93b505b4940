"""The two kinds of request: one that a service of the agent answers, and one that the kernel answers."""

from __future__ import annotations

import functools
import importlib
import typing
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar

if TYPE_CHECKING:
    from fabric_kernel.common.shell.context import Context
    from fabric_kernel.common.wire.channel import Channel

P = ParamSpec("P")
Answer = TypeVar("Answer")
Service = TypeVar("Service")


class Declaration(Generic[P, Answer]):
    def __init__(self, signature: Callable[P, Answer]) -> None:
        self._signature = signature

    @functools.cached_property
    def answer_type(self) -> Any:
        return typing.get_type_hints(self._signature)["return"]


class Request(Declaration[P, Answer]):
    """Answered by the method of the same name in an agent's service."""

    @property
    def name(self) -> str:
        return f"{self._signature.__module__.rpartition('.')[2]}.{self._signature.__name__}"

    def handler(
        self, method: Callable[Concatenate[Service, Channel, P], Coroutine[Any, Any, Answer]]
    ) -> Callable[Concatenate[Service, Channel, P], Coroutine[Any, Any, Answer]]:
        """Marks the method that answers, so that mypy checks its signature."""
        assert method.__name__ == self._signature.__name__
        return method


class Operation(Declaration[P, Answer]):
    """Answered on the main thread of the shell that holds the variables, between cells."""

    def __init__(self, signature: Callable[P, Answer], module: str) -> None:
        super().__init__(signature)
        self.name = f"{module}:{signature.__name__}"

    def handler(
        self, function: Callable[Concatenate[Context, P], Answer]
    ) -> Callable[Concatenate[Context, P], Answer]:
        """Marks the function that answers, so that mypy checks its signature."""
        assert self.name == f"{function.__module__}:{function.__name__}"
        return function


def operation(module: str) -> Callable[[Callable[P, Answer]], Operation[P, Answer]]:
    """`module` holds the handler. It is named and not imported, so that a kernel loads only what it uses."""
    return lambda signature: Operation(signature, f"fabric_kernel.{module}")


def find_handler(operation_name: str) -> Callable[..., Any]:
    module, _, function = operation_name.partition(":")
    return getattr(importlib.import_module(module), function)
