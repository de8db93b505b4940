"""Checks what the agent says against its declared type. A sandbox is not trusted."""

from __future__ import annotations

import time
from typing import Any, Generic, TypeVar

from fabric_kernel.common.wire.channel import Channel
from fabric_kernel.config.log import log
from fabric_kernel.errors import SandboxError

Answer = TypeVar("Answer")


def checked(answer: Any, declared_type: Any) -> Any:
    import msgspec  # Not before a sandbox is on its way.

    try:
        return msgspec.convert(answer, declared_type)
    except msgspec.ValidationError as error:
        raise SandboxError(
            f"The sandbox gave an answer that makes no sense ({error}). Try again, or start a new sandbox."
        ) from error


class Exchange(Channel, Generic[Answer]):
    """The host's end of one request."""

    answer_type: Any
    name = ""
    began = 0.0

    def end(self, error: BaseException | None) -> None:
        if not self._ended:
            outcome = type(error).__name__ if error else "answered"
            log.debug("%s: %s after %.1f ms", self.name, outcome, (time.monotonic() - self.began) * 1000)
        super().end(error)

    async def result(self) -> Answer:
        return checked(await super().result(), self.answer_type)

    def __enter__(self) -> Exchange[Answer]:
        return self
