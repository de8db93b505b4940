"""Replaces one of the agent's own small files, so that no reader finds it half written."""

from __future__ import annotations

import os


def replace_text(path: str, text: str, *, durable: bool = False) -> None:
    with open(f"{path}.new", "w") as file:
        file.write(text)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    os.replace(file.name, path)
