"""The debugger at the protocol's level: beside stock ipykernel, and across every change of kernel."""

import json
import re

from tests.support.needs import need_program
from tests.support.notebook import WAIT, Notebook, until

DOUBLE = "def double(x):\n    y = x * 2\n    return y"
CLIENT = {"clientID": "test", "adapterID": "test", "pathFormat": "path", "linesStartAt1": True}


class Debugging:
    """Speaks as JupyterLab does."""

    def __init__(self, notebook):
        self.notebook, self._seq = notebook, 0

    def ask(self, command, *, success=True, **arguments):
        self._seq += 1
        content = {"type": "request", "seq": self._seq, "command": command, "arguments": arguments}
        reply = self.notebook.finish(
            self.notebook.request("debug_request", content, "control"), "control"
        ).reply
        assert (reply["success"], reply["command"]) == (success, command), reply
        return reply.get("body")

    def start(self):
        capabilities = self.ask("initialize", **CLIENT)
        self.ask("attach")
        return capabilities

    def break_in(self, code, line, **details):
        path = self.ask("dumpCell", code=code)["sourcePath"]
        return self.break_at(path, line, **details)

    def break_at(self, path, line, **details):
        placed = self.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": line, **details}])
        assert [(each["verified"], each["line"]) for each in placed["breakpoints"]] == [(True, line)]
        return path

    def run_until_stopped(self, code):
        self._cell = self.notebook.send(code)
        return self.stop()

    def stop(self):
        """The path and line of the next stop."""
        self._thread = self.event("stopped")["threadId"]
        self.stack = self.ask("stackTrace", threadId=self._thread)["stackFrames"]
        return self.stack[0]["source"]["path"], self.stack[0]["line"]

    def event(self, name):
        def is_it(message):
            return message["msg_type"] == "debug_event" and message["content"]["event"] == name

        return self.notebook.take(is_it)["content"]["body"]

    def locals(self):
        scope = self.ask("scopes", frameId=self.stack[0]["id"])["scopes"][0]
        found = self.ask("variables", variablesReference=scope["variablesReference"])["variables"]
        return {each["name"]: each["value"] for each in found}

    def step(self):
        self.ask("next", threadId=self._thread)
        self.event("continued")  # Or `go_on` would take it for its own.
        return self.stop()

    def go_on(self, how="continue"):
        self.ask(how, threadId=self._thread)
        self.event("continued")
        return self.outcome()

    def outcome(self):
        return self.notebook.finish(self._cell)


class Watched(Notebook):
    def take(self, wanted):
        """Remove and return the first IOPub message that is `wanted`, whatever its parent."""
        for messages in self._outputs.values():
            for message in filter(wanted, messages):
                messages.remove(message)
                return message
        while not wanted(message := self.client.get_iopub_msg(timeout=WAIT)):
            self._outputs.setdefault(message["parent_header"].get("msg_id"), []).append(message)
        return message


def session(notebook):
    debugger = Debugging(notebook)
    seen = [debugger.ask("debugInfo"), debugger.start(), debugger.break_in(DOUBLE, 2)]
    notebook.run(DOUBLE)
    seen += [debugger.run_until_stopped("z = double(21)\nz"), debugger.locals()]
    seen += [[(frame["name"], frame["source"]["path"]) for frame in debugger.stack]]
    seen += [debugger.ask("source", source=debugger.stack[0]["source"])]
    seen += [debugger.step(), debugger.locals()]
    seen += [debugger.ask("evaluate", expression="y + 1", frameId=debugger.stack[0]["id"])["result"]]
    seen += [debugger.step()]
    seen += [debugger.go_on("next").value, debugger.ask("richInspectVariables", variableName="z")]
    seen += [(info := debugger.ask("debugInfo"))]
    debugger.ask("disconnect", restart=False, terminateDebuggee=False)
    seen += [notebook.value("double(1)"), debugger.ask("debugInfo")]
    return json.loads(json.dumps(seen).replace(info["tmpFilePrefix"], "CELLS/"))


def test_a_session_is_that_of_stock_ipykernel(folder, host):
    need_program("bwrap")
    with Watched(folder, stock=True) as stock:
        expected = session(stock)
    assert expected[4] == {"x": "21"} and re.fullmatch(r"CELLS/\d+\.py", expected[2])
    with Watched(folder, "bubblewrap --network false") as fabric:
        fabric.run("pass")
        assert session(fabric) == expected
    with Watched(folder, host.words) as fabric:
        seen = session(fabric)  # Its first steps come before there is a sandbox.
    promised, real = seen.pop(1), expected.pop(1)
    assert seen == expected
    assert [each["filter"] for each in promised.pop("exceptionBreakpointFilters")] == [
        each["filter"] for each in real["exceptionBreakpointFilters"]
    ]
    assert promised.items() <= real.items()
    until(lambda: not host.processes())


def test_breakpoints_follow_the_notebook(folder, host):
    need_program("bwrap")
    (helper := folder / "helper.py").write_text("def half(x):\n    return x / 2\n")
    with Watched(folder, "bubblewrap") as notebook:
        notebook.run(DOUBLE)
        notebook.run("import helper")
        debugger = Debugging(notebook)
        debugger.start()
        path = debugger.break_in(DOUBLE, 2, condition="x > 1")
        debugger.break_at(str(helper), 2)
        before = debugger.ask("debugInfo")

        moved = notebook.run(f"%fabric handoff {host.words} --json")
        assert json.loads(moved.stdout)["carried"] == ["double", "helper"]
        assert not moved.of("debug_event") and debugger.ask("debugInfo") == before
        debugger.ask("variables", variablesReference=12345, success=False)
        assert debugger.run_until_stopped("double(1), double(2)") == (path, 2)
        assert debugger.locals() == {"x": "2"} and debugger.go_on().value == "(2, 4)"
        assert debugger.run_until_stopped("helper.half(2)") == (str(helper), 2)
        assert "x / 2" in debugger.ask("source", source={"path": str(helper)})["content"]

        # It dies while it is stopped.
        kill = {"expression": "__import__('os').abort()", "frameId": debugger.stack[0]["id"]}
        notebook.request(
            "debug_request",
            {"type": "request", "seq": 0, "command": "evaluate", "arguments": kill},
            "control",
        )
        assert "SIGABRT" in debugger.outcome().error and debugger.event("continued")
        assert debugger.ask("debugInfo") == before
        assert debugger.run_until_stopped("double(3)") == (path, 2)
        assert debugger.go_on().value == "6"

        split = "a = 1\n%fabric use bubblewrap\nb = 2\nb + 1"
        split_path = debugger.break_in(split, 4)
        assert debugger.run_until_stopped(split) == (split_path, 4)
        assert debugger.go_on().value == "3"
        until(lambda: not host.processes())

        # Fabric's own work calls the user's code, and raises exceptions, without stopping.
        odd = "class Odd:\n    def __reduce__(self):\n        raise TypeError('no')\nodd = Odd()"
        odd_path = debugger.break_in(odd, 3)
        notebook.run(odd)
        assert [each["name"] for each in notebook.fabric("snapshot")["not_carried"]] == ["odd"]
        assert debugger.run_until_stopped("odd.__reduce__()") == (odd_path, 3)
        assert debugger.go_on().error == "TypeError: no"
        debugger.ask("setExceptionBreakpoints", filters=["raised"])
        notebook.fabric("handoff --new")
        assert debugger.run_until_stopped("try:\n    1 / 0\nexcept Exception:\n    pass")[1] == 2
        assert debugger.go_on().error is None
