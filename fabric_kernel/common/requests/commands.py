"""Commands in the environment that cells have."""

from fabric_kernel.common.requests.declarations import Request


@Request
def run(
    *,
    argv: list[str],
    cwd: str | None = None,
    env: dict[str, str] | None = None,
    terminal: tuple[int, int] | None = None,
) -> int:
    """Answers with the exit code when the command ends, even if it left a server in the background.

    `terminal` is rows and columns. Cancelling ends the command and all that it started.
    """


@Request
def record_figures(*, env: dict[str, str]) -> dict[str, str]:
    """`env` for a command whose matplotlib figures go into the new file that `FABRIC_CHARTS` names."""


@Request
def take_figures(*, file: str) -> None:
    """Send each figure in that file as JSON, by MIME type, and remove the file."""
