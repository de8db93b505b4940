"""What `upload` and `download` share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from fabric_kernel.common.files.stamps import malformed
from fabric_kernel.errors import TransferError, TrustError
from fabric_kernel.workspace.notices import printable
from fabric_kernel.workspace.reports import TransferReport, skipped
from fabric_kernel.workspace.workspace import Workspace


def resolve_safely(workspace: Workspace, path: str) -> str:
    """A sandbox may have made any link in the workspace: none is followed out, or to what is guarded."""
    real = os.path.realpath(path)
    if real != path and workspace.inside(path) is not None and not _is_ordinary(workspace, real):
        typed = printable(os.path.relpath(path, workspace.folder))
        raise TrustError(
            f"{typed} leads through a link to a place that the sandbox may not use. "
            f"If you mean {printable(real)}, name it by that path."
        )
    return real


def _is_ordinary(workspace: Workspace, path: str) -> bool:
    inside = workspace.inside(path)
    return inside is not None and workspace.rules().returns(inside, os.path.isdir(path))


def parse_names(value: Any) -> dict[str, str | None]:
    if (
        type(value) is not dict
        or not value
        or any(v is not None and type(v) is not str for v in value.values())
    ):
        raise malformed("an answer")
    return value


def with_first(path: str, name: str) -> str:
    _, slash, rest = path.partition("/")
    return name + slash + rest


def origin_of(origins: Mapping[str, str | None], sent: str) -> str | None:
    """Where a file came from, given that of each thing that the user named."""
    first, _, rest = ("", "", sent) if "" in origins else sent.partition("/")
    top = origins.get(first)
    return None if top is None else "/".join(filter(None, (top, rest)))


def conclude(
    workspace: Workspace, verb: str, report: TransferReport, problems: dict[str, str]
) -> TransferReport:
    if problems and not report.paths:
        path, problem = min(problems.items())
        raise TransferError(f"{printable(path)} was not {verb}: {printable(problem)}. Name another path.")
    workspace.notices.problems(f"Not {verb}", problems)
    report.paths.sort()
    report.skipped = skipped(problems)
    return report
