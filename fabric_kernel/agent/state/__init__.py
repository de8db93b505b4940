"""Saves and loads a notebook's live Python state."""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Callable
from typing import Any


def track(shell: Any, workspace: str, secret_names: list[str]) -> None:
    shell.fabric_workspace = workspace


def _names(shell: Any) -> list[str]:
    return [name for name in shell.user_ns if name not in shell.user_ns_hidden and name[0] != "_"]


def save(shell: Any, sink: Any, names: list[str] | None = None) -> dict[str, Any]:
    saved: dict[str, Any] = {"format": 0, "python": "%d.%d" % sys.version_info[:2], "chunks": [], "bytes": 0}
    saved |= {"carried": [], "not_carried": [], "notices": [], "variables": {}, "modules": [], "parts": {}}
    saved["execution_count"] = shell.execution_count
    for name in _names(shell) if names is None else names:
        value = shell.user_ns[name]
        is_module = isinstance(value, types.ModuleType)
        try:
            data = pickle.dumps((is_module, value.__name__ if is_module else value))
        except Exception as error:
            saved["not_carried"].append({"name": name, "reason": str(error), "cell": None, "source": ""})
            continue
        saved["parts"][name] = chunks = sink.put(data)
        saved["chunks"] += chunks
        saved["bytes"] += len(data)
        saved["carried"].append(name)
        saved["variables"][name] = {"type": type(value).__name__, "size": len(data), "digest": "".join(chunks)}
    return saved


def load(shell: Any, saved: dict[str, Any], source: Any, *, replace: bool = True, on_variable: Any = None) -> Any:
    report: dict[str, Any] = {"carried": [], "not_carried": list(saved["not_carried"]), "notices": []}
    for name in _names(shell) if replace else []:
        del shell.user_ns[name]
    for name, chunks in saved["parts"].items():
        data = bytearray(saved["variables"][name]["size"])
        source.read_into(chunks, memoryview(data))
        try:
            is_module, value = pickle.loads(data)
            shell.user_ns[name] = __import__("importlib").import_module(value) if is_module else value
            report["carried"].append(name)
        except Exception as error:
            report["not_carried"].append({"name": name, "reason": str(error), "cell": None, "source": ""})
    return report


def register_reducer(kind: type, function: Callable[[Any], Any]) -> None:
    __import__("copyreg").pickle(kind, function)
