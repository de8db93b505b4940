"""The user's own settings: those of IPython and matplotlib at home, and the login files of a server."""

from fabric_kernel.common.requests.declarations import Request


@Request
def apply(*, files: dict[str, str], log_in: bool) -> str:
    """Give cells these files, which start with `ipython/` or `matplotlib/`.

    With `log_in`, also give them what the account's login files export. Answers with why that failed, or "".
    """
