"""What the methods of a sandbox return. All of it is plain data, and as untrusted as the sandbox."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from fabric_kernel.common.wire.jupyter import CHART_TYPE
from fabric_kernel.sandbox.capture import Taken

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Fields(dict[str, Any]):
    """A JSON object whose keys also read as attributes."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no field '{name}'. The fields are {', '.join(self)}.") from None


class SandboxInfo(Fields):
    """A row of `Sandbox.list()`, with the keys of `fabric list --json`."""

    id: str
    provider: str
    status: str
    name: str | None


class Chart(Fields):
    """A matplotlib figure's data. Its other fields depend on its type."""

    type: str
    title: str | None
    elements: list[Any]


def _as_fields(value: Any, depth: int = 8) -> Any:
    if depth and isinstance(value, dict):
        return Fields({key: _as_fields(item, depth - 1) for key, item in value.items()})
    if depth and isinstance(value, list):
        return [_as_fields(item, depth - 1) for item in value]
    return value


class _Format:
    def __init__(self, mime_type: str) -> None:
        self._mime_type = mime_type

    def __get__(self, result: Result, owner: type) -> str | None:
        value = result.data.get(self._mime_type) if result else None
        return value if isinstance(value, str) else None


@dataclass(repr=False)
class Result:
    """One thing that the code displayed, or its last value. Pictures and PDF are base64, as in Jupyter."""

    data: dict[str, Any]
    """Every format, by MIME type."""
    is_main_result: bool = False

    text = _Format("text/plain")
    html = _Format("text/html")
    markdown = _Format("text/markdown")
    latex = _Format("text/latex")
    svg = _Format("image/svg+xml")
    png = _Format("image/png")
    jpeg = _Format("image/jpeg")
    pdf = _Format("application/pdf")
    javascript = _Format("application/javascript")

    @property
    def json(self) -> Any:
        return self.data.get("application/json")

    @property
    def chart(self) -> Chart | None:
        found = self.data.get(CHART_TYPE)
        return Chart(_as_fields(found)) if isinstance(found, dict) else None

    def formats(self) -> list[str]:
        """The names of the attributes that have a value."""
        names = [name for name, value in vars(Result).items() if isinstance(value, _Format | property)]
        return [name for name in names if getattr(self, name) is not None]

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # Only what can't run in the viewer's browser.
        return {kind: self.data[kind] for kind in ("image/png", "image/jpeg") if kind in self.data}

    def __repr__(self) -> str:
        return f"Result({(self.text or '')[:80]!r}, formats={self.formats()})"


@dataclass(frozen=True)
class ExecutionError:
    """An exception in the code, or the failure of a program in another language."""

    name: str
    value: str
    traceback: str = field(default="", repr=False)

    @classmethod
    def from_content(cls, content: dict[str, Any]) -> ExecutionError:
        lines = content.get("traceback")
        traceback = "\n".join(map(str, lines)) if isinstance(lines, list) else ""
        return cls(str(content.get("ename")), str(content.get("evalue")), _COLOURS.sub("", traceback))

    def __str__(self) -> str:
        return f"{self.name}: {self.value}"


@dataclass
class ExecResult:
    exit_code: int = 0
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False
    """There was more output than is kept. Callbacks got all of it."""


@dataclass
class Execution(ExecResult):
    """For Python, `exit_code` is 1 if the code raised."""

    results: list[Result] = field(default_factory=list)
    error: ExecutionError | None = None

    @property
    def text(self) -> str | None:
        """The last expression's value, as the notebook would print it."""
        return next((result.text for result in self.results if result.is_main_result), None)


@dataclass(frozen=True)
class Snapshot:
    id: str
    name: str
    created: str
    files: list[str]
    """Paths within the workspace."""
    carried: list[str]
    not_carried: list[dict[str, Any]]
    """Objects with `name` and `reason`."""
    skipped_files: list[dict[str, Any]]
    bytes_total: int
    bytes_new: int

    @classmethod
    def of(cls, taken: Taken) -> Snapshot:
        manifest, saved = taken.manifest, taken.manifest.variables or {}
        files = sorted(entry.path for entry in manifest.files or () if entry.kind != "folder")
        names = manifest.id, manifest.label, manifest.created
        contents = files, saved["carried"], saved["not_carried"], manifest.skipped_files
        return cls(*names, *contents, manifest.bytes_total, taken.bytes_new)
