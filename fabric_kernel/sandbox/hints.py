"""Names the fix when a cell fails for want of something that only this computer has."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator

from fabric_kernel.common.packages.pip_settings import names_in_use
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message
from fabric_kernel.sandbox.network_hints import network_hint
from fabric_kernel.sandbox.runtime import ON_HOST

_LAST_MESSAGES, _MAX_MESSAGE_BYTES, _MAX_PATHS = 8, 1 << 16, 12
_CANNOT_OPEN = (
    r"no such file|(?:can ?not|can't|could ?n[o']t|unable to|failed to|error) (?:open|access|stat|load)"
)
_MISSING = re.compile(rf"{_CANNOT_OPEN}|not found|not exist|no files found", re.IGNORECASE)
_NOT_ON_THE_INDEX = re.compile(r"No matching distribution found|No solution found when resolving")
_QUOTED = re.compile(r"""(?<!\w)['"\u2018]([^'"\u2018\u2019\n]+)['"\u2019]""")
_BARE_PATH = re.compile(r"[\w~.+-]*[/.][\w./+-]*\w")


class Hints:
    """Shell lines, `%run` and native libraries print their failures, so the last output is read too."""

    def __init__(self, sandbox: LiveSandbox) -> None:
        self._sandbox, self._target, self._workspace = sandbox, sandbox.target, sandbox.workspace
        self._printed: deque[Message] = deque(maxlen=_LAST_MESSAGES)

    def see(self, message: Message) -> None:
        if message.kind == "stream" and len(message.content) <= _MAX_MESSAGE_BYTES:
            self._printed.append(message)

    def after_cell(self, request: Message, reply: Message) -> None:
        error = str(reply.read().get("evalue", ""))
        if self._target.label in ON_HOST or not (error or self._printed):
            return
        if hint := self._hint(str(request.read().get("code", "")), error):
            self._sandbox.session.reporter.notice(hint)

    def _hint(self, code: str, error: str) -> str | None:
        from fabric_kernel.workspace.hints import host_only_hint

        printed = "".join(str(message.read().get("text", ""))[-2000:] for message in self._printed)
        sandbox_workspace = self._sandbox.workspace_path
        if hint := network_hint(self._target, f"{error[:2000]}\n{printed}", code):
            return hint
        if _NOT_ON_THE_INDEX.search(printed):
            return self._about_the_index()
        if error and (hint := host_only_hint(self._workspace, error[:2000], sandbox_workspace)):
            return hint
        paths = list(dict.fromkeys(_missing_paths(f"{error[:2000]}\n{printed}", code)))[:_MAX_PATHS]
        hints = (host_only_hint(self._workspace, f"{path!r} not found", sandbox_workspace) for path in paths)
        return next(filter(None, hints), None)

    def _about_the_index(self) -> str | None:
        given = {variable.name for variable in self._target.env}
        if self._target.provider == "bubblewrap" or not (names := set(names_in_use(os.environ)) - given):
            return None
        return (
            f"The installer on {self._target.label} does not have this computer's settings "
            f"({', '.join(sorted(names))}, from the environment or pip.conf). Pass them with --env, "
            "or install the package on this computer before a handoff, and it follows."
        )


def _missing_paths(text: str, code: str) -> Iterator[str]:
    for line in filter(_MISSING.search, text.splitlines()):
        named = [*_QUOTED.findall(line), *_BARE_PATH.findall(line)]
        if not named and re.search(_CANNOT_OPEN, line, re.IGNORECASE):
            named = _QUOTED.findall(code)  # SQLite, for one, does not say which file.
        yield from named
