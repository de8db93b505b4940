"""The hosts that the user's SSH config names, for suggestions and Tab completion."""

from __future__ import annotations

import glob
import os
import re
from pathlib import Path

_LINE = re.compile(r"^[ \t]*(host|include)[ \t=]+([^#\n]*)", re.IGNORECASE | re.MULTILINE)
_WORD = re.compile(r'"([^"]*)"|(\S+)')


def configured_hosts() -> list[str]:
    """Each name after `Host` that is no pattern. OpenSSH has no command that lists them."""
    folder = Path("~/.ssh").expanduser()
    files, hosts = [folder / "config"], []
    for file in files:
        try:
            text = file.read_text(encoding="utf-8", errors="replace")
        except OSError:
            continue
        for keyword, rest in _LINE.findall(text):
            for word in (quoted or bare for quoted, bare in _WORD.findall(rest)):
                if keyword.lower() == "include":
                    found = sorted(glob.glob(str(folder / os.path.expanduser(word))))
                    files += [path for name in found if (path := Path(name).resolve()) not in files]
                elif re.fullmatch(r"\w[\w.+-]*", word):
                    hosts.append(word)
    return list(dict.fromkeys(hosts))
