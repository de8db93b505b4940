"""What the user is told about files. Their names may come from a sandbox."""

from __future__ import annotations

from collections.abc import Iterable

from fabric_kernel.common.files.rules import SECRET, Rules, how_to_send
from fabric_kernel.reporter import Reporter


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text[:200])


def name_some(paths: Iterable[str]) -> str:
    names = sorted(paths)
    more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
    return ", ".join(map(printable, names[:4])) + more


class Notices:
    """Tells the user each thing about a file once, however often it comes up."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._told: set[tuple[str, str]] = set()

    def once(self, text: str) -> None:
        self.about([""], text, "")

    def about(self, paths: Iterable[str], before: str, after: str = ".") -> None:
        if new := [path for path in paths if (path, before + after) not in self._told]:
            self._told.update((path, before + after) for path in new)
            self._reporter.notice(before + name_some(new) + after)

    def credentials(self, rules: Rules) -> None:
        """Name the credentials that `rules` have held back since the last call."""
        if new := [path for path in rules.take_held_back() if (path, SECRET) not in self._told]:
            self._told.update((path, SECRET) for path in new)
            self._reporter.notice(how_to_send(new))

    def parted_links(self, paths: Iterable[str]) -> None:
        self.about(paths, "Other hard links to these keep the earlier content: ")

    def problems(self, heading: str, problems: dict[str, str], advice: str = "") -> None:
        by_reason: dict[str, list[str]] = {}
        for path, reason in problems.items():
            by_reason.setdefault(reason, []).append(path)
        for reason, paths in list(by_reason.items())[:40]:
            self.about(paths, f"{heading}: ", f" ({printable(reason)}).{advice}")
