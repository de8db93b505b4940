"""A real kernel, driven as a frontend drives it."""

import json
import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

WAIT = 120
_SPEC = Path(__file__).parents[2] / "kernelspecs" / "fabric" / "kernel.json"


def until(condition, seconds=WAIT):
    """Wait for something that gives no event, such as another process's file. Returns what it found."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


@dataclass
class Outcome:
    reply: dict
    messages: list = field(default_factory=list)

    def of(self, kind):
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def value(self):
        return next((content["data"]["text/plain"] for content in self.of("execute_result")), None)

    @property
    def shown(self):
        return "\n".join(content["data"].get("text/plain", "") for content in self.of("display_data"))

    @property
    def error(self):
        return f"{self.reply['ename']}: {self.reply['evalue']}" if self.reply["status"] == "error" else None


class Notebook:
    """`with Notebook(folder, provider="subprocess") as notebook:`. `stock=True` gives plain ipykernel."""

    def __init__(self, folder, provider=None, *, env=None, stock=False, python=sys.executable):
        self.folder = Path(folder)
        self._env = {**os.environ, **({"FABRIC_PROVIDER": provider} if provider else {}), **(env or {})}
        spec = json.loads(_SPEC.read_text())
        spec["argv"][0] = str(python)
        if stock:
            spec["argv"][1:] = ["-m", "ipykernel_launcher", "-f", "{connection_file}"]
            self._env["IPYTHONDIR"] = str(Path(self._env["FABRIC_HOME"], "ipython"))
        self.manager = KernelManager()
        self.manager._kernel_spec = KernelSpec(**spec)
        self._outputs, self._replies = {}, {}

    def __enter__(self):
        self.manager.start_kernel(cwd=str(self.folder), env=self._env)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(WAIT)
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=not self.manager.is_alive())

    @property
    def process(self):
        return psutil.Process(self.manager.provisioner.pid)

    def restart(self):
        self.manager.restart_kernel()
        self.client.wait_for_ready(WAIT)

    def send(self, code, **options):
        return self.client.execute(code, **options)

    def request(self, kind, content, channel="shell", buffers=None):
        message = self.client.session.msg(kind, content)
        self.client.session.send(getattr(self.client, f"{channel}_channel").socket, message, buffers=buffers)
        return message["header"]["msg_id"]

    def outputs(self, request, enough):
        """The IOPub messages of a request, once one of them satisfies `enough`."""
        found = self._outputs.setdefault(request, [])
        done = any(map(enough, found))
        while not done:
            message = self.client.get_iopub_msg(timeout=WAIT)
            self._outputs.setdefault(parent := message["parent_header"].get("msg_id"), []).append(message)
            done = parent == request and enough(message)
        return found

    def await_text(self, request, text):
        self.outputs(
            request, lambda message: text in str(message["content"]) and "code" not in message["content"]
        )

    def finish(self, request, channel="shell"):
        messages = self.outputs(request, lambda message: message["content"].get("execution_state") == "idle")
        while channel and request not in self._replies:
            reply = getattr(self.client, f"get_{channel}_msg")(timeout=WAIT)
            self._replies[reply["parent_header"]["msg_id"]] = reply["content"]
        return Outcome(self._replies.pop(request, {}), list(messages))

    def attempt(self, code, **options):
        return self.finish(self.send(code, **options))

    def run(self, code, **options):
        outcome = self.attempt(code, **options)
        assert outcome.reply["status"] == "ok", "\n".join(
            [outcome.stderr, *outcome.reply.get("traceback", ())]
        )
        return outcome

    def value(self, expression):
        return self.run(expression).value

    def error(self, code):
        outcome = self.attempt(code)
        assert outcome.error, f"{code} did not fail"
        return outcome.error

    def fabric(self, line):
        """The JSON result of a `%fabric` line."""
        return json.loads(self.run(f"%fabric --json {line}").stdout)
