"""What a frontend has asked of the debugger. It outlasts kernels, and answers while there is none."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

CELL_FOLDER = f"/fabric/ipykernel_{os.getpid()}/"
"""Where frontends believe that cells' files are. Each kernel process has a folder of its own."""

_HASH_SEED = 0xC70F6907
_OPENING = {"initialize": {"adapterID": "fabric", "pathFormat": "path"}, "attach": {}}
_OTHER_BREAKPOINTS = ("setExceptionBreakpoints", "setFunctionBreakpoints")
_FEATURES = """ClipboardContext CompletionsRequest ConditionalBreakpoints ConfigurationDoneRequest
    DelayedStackTraceLoading EvaluateForHovers ExceptionInfoRequest ExceptionOptions FunctionBreakpoints
    GotoTargetsRequest HitConditionalBreakpoints LogPoints ModulesRequest SetExpression SetVariable
    StepInTargetsRequest TerminateRequest ValueFormattingOptions"""
_CAPABILITIES = {
    **{f"supports{feature}": True for feature in _FEATURES.split()},
    "exceptionBreakpointFilters": [
        {"filter": "raised", "label": "Raised Exceptions", "default": False},
        {"filter": "uncaught", "label": "Uncaught Exceptions", "default": True},
        {"filter": "userUnhandled", "label": "User Uncaught Exceptions", "default": False},
    ],
}


def part(message: Json, name: str) -> Json:
    """The object under `name`, or an empty one."""
    return value if isinstance(value := message.get(name), dict) else {}


class DebugSession:
    def __init__(self) -> None:
        self.is_started = False
        self._settings: dict[str, Json] = dict(_OPENING)
        self._cells: dict[str, str] = {}
        self._breakpoints: dict[str, Json] = {}

    def note(self, request: Json, reply: Json) -> None:
        command, arguments, body = request.get("command"), part(request, "arguments"), part(reply, "body")
        if command == "disconnect":
            self.is_started, self._settings, self._breakpoints = False, dict(_OPENING), {}
        elif not reply.get("success"):
            return
        elif command == "debugInfo":  # A sandbox that was attached to may bring a session along.
            self.is_started = self.is_started or body.get("isStarted") is True
        elif command in (*_OPENING, *_OTHER_BREAKPOINTS):
            self.is_started, self._settings[str(command)] = True, arguments
        elif command == "dumpCell":
            self._cells[str(body.get("sourcePath"))] = str(arguments.get("code"))
        elif command == "setBreakpoints":
            self._breakpoints[_source_path(arguments)] = arguments

    def opening(self) -> Iterator[tuple[str, Json]]:
        """The commands, with their arguments, that start a debugger."""
        return ((command, self._settings[command]) for command in _OPENING)

    def breakpoints(self) -> Iterator[tuple[str, Json]]:
        """The commands that give a started debugger this session's breakpoints."""
        for path, arguments in self._breakpoints.items():
            if arguments.get("breakpoints"):
                if path in self._cells:
                    yield "dumpCell", {"code": self._cells[path]}
                yield "setBreakpoints", arguments
        yield from ((name, self._settings[name]) for name in _OTHER_BREAKPOINTS if name in self._settings)

    def knows_source(self, request: Json) -> bool:
        """Whether this asks for the text of a cell, which only an earlier kernel may have been given."""
        return request.get("command") == "source" and _source_path(part(request, "arguments")) in self._cells

    def answer(self, request: Json) -> Json:
        """The reply of a debugger in a kernel that has run nothing."""
        command = request.get("command")
        body = self._body(str(command), part(request, "arguments"))
        reply = {"type": "response", "seq": 0, "request_seq": request.get("seq"), "command": command}
        if body is None:
            return reply | {
                "success": False,
                "message": "No sandbox is running. Run a cell first.",
                "body": {},
            }
        return reply | {"success": True, "body": body}

    def _body(self, command: str, arguments: Json) -> Json | None:
        if command == "dumpCell":
            from ipykernel.compiler import murmur2_x86

            return {"sourcePath": f"{CELL_FOLDER}{murmur2_x86(str(arguments.get('code')), _HASH_SEED)}.py"}
        if command == "source":
            code = self._cells.get(_source_path(arguments))
            return None if code is None else {"content": code}
        if command == "setBreakpoints":
            verified = {"verified": True, "source": part(arguments, "source")}
            return {"breakpoints": [verified | line for line in _lines(arguments)]}
        bodies: dict[str, Json] = {
            "initialize": _CAPABILITIES,
            "debugInfo": self._info(),
            "inspectVariables": {"variables": []},
            "modules": {"modules": [], "totalModules": 0},
            "threads": {"threads": []},
            **{name: {} for name in ("attach", "configurationDone", "disconnect", *_OTHER_BREAKPOINTS)},
        }
        return bodies.get(command)

    def _info(self) -> Json:
        return {
            "isStarted": self.is_started,
            "hashMethod": "Murmur2",
            "hashSeed": _HASH_SEED,
            "tmpFilePrefix": CELL_FOLDER,
            "tmpFileSuffix": ".py",
            "breakpoints": [
                {"source": path, "breakpoints": _lines(each)} for path, each in self._breakpoints.items()
            ],
            "stoppedThreads": [],
            "richRendering": True,
            "exceptionPaths": ["Python Exceptions"],
            "copyToGlobals": True,
        }


def _source_path(arguments: Json) -> str:
    return str(part(arguments, "source").get("path"))


def _lines(arguments: Json) -> list[Json]:
    wanted = arguments.get("breakpoints")
    wanted = wanted if isinstance(wanted, list) else []
    return [{"line": each.get("line")} for each in wanted if isinstance(each, dict)]
