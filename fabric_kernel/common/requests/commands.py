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
