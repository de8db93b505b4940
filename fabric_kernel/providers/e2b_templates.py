"""E2B fixes a sandbox's size in its template, so `--cpus` and `--memory` need a template of that size."""

from __future__ import annotations

import asyncio
import hashlib
import math
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from fabric_kernel.config.images import default_image
from fabric_kernel.config.target import Target
from fabric_kernel.reporter import Reporter, printable

_DEFAULT_CPUS, _DEFAULT_MEMORY_MIB = 2, 2048
_MEMORY_STEP_MIB = 128
_OTHERS_BUILD_SECONDS = 600.0


class Size(NamedTuple):
    """The fields have the names of the SDK's arguments."""

    cpu_count: int
    memory_mb: int


class Templates:
    def __init__(self, sdk: Any, auth: Mapping[str, Any], reporter: Reporter) -> None:
        self._sdk, self._auth, self._reporter = sdk, auth, reporter

    async def for_target(self, target: Target) -> tuple[str, Size]:
        """The name of a template that allows the target's size, built if need be, and that size."""
        info = await self._find(target.image) if target.image else None
        base = info and info.default_build
        size = _size(target, base)
        if target.image and base and _allows(base, size):
            return target.image, size
        # The base's build is in the name, so that a template which the user rebuilds is followed.
        origin = f"{target.image} {base and base.build_id}" if target.image else default_image()
        digest = hashlib.sha256(origin.encode()).hexdigest()[:8]
        name = f"fabric-{size.cpu_count}cpu-{size.memory_mb}mb-{digest}"
        if not await self._is_ready(name):
            await self._build(name, target.image, size)
        return name, size

    async def _find(self, name: str) -> Any:
        try:
            return await self._sdk.AsyncTemplate.get_info(name, **self._auth)
        except self._sdk.TemplateException as error:
            if error.status_code in (403, 404):  # Another team's public template can be used, but not read.
                return None
            raise

    async def _is_ready(self, name: str) -> bool:
        """Waits for a build that another kernel began, since a second build would cancel it."""
        deadline = time.monotonic() + _OTHERS_BUILD_SECONDS
        while (info := await self._find(name)) and not info.default_build:
            if info.build_status != self._sdk.TemplateBuildStatus.BUILDING or time.monotonic() > deadline:
                return False
            self._reporter.progress(f"Waiting for E2B to build the template {name}")
            await asyncio.sleep(1)
        return info is not None

    async def _build(self, name: str, base: str | None, size: Size) -> None:
        activity = f"Building the E2B template {name}, once"
        self._reporter.progress(activity)

        def show(entry: Any) -> None:
            self._reporter.progress(f"{activity}: {printable(' '.join(entry.message.split()))[:200]}")

        blank = self._sdk.AsyncTemplate()
        recipe = blank.from_template(base) if base else blank.from_image(default_image())
        try:
            await self._sdk.AsyncTemplate.build(
                recipe, name, on_build_logs=show, **size._asdict(), **self._auth
            )
        except self._sdk.BuildException:
            if not await self._is_ready(name):
                raise


def _size(target: Target, base: Any) -> Size:
    """E2B gives one CPU or an even number. What the target leaves open is as in the base template."""
    cpus, memory = (base.cpu_count, base.memory_mb) if base else (_DEFAULT_CPUS, _DEFAULT_MEMORY_MIB)
    if target.cpus:
        cpus = 1 if target.cpus <= 1 else 2 * math.ceil(target.cpus / 2)
    if target.memory:
        memory = math.ceil(target.memory / 2**20 / _MEMORY_STEP_MIB) * _MEMORY_STEP_MIB
    return Size(cpus, memory)


def _allows(build: Any, size: Size) -> bool:
    has_cpus = size.cpu_count == build.cpu_count or size.cpu_count <= (build.max_cpu_count or 0)
    return has_cpus and build.memory_mb <= size.memory_mb <= (build.max_memory_mb or build.memory_mb)
