"""A real kernel, driven as a frontend drives it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import psutil
from jupyter_client.connect import port_names
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

WAIT = 120
Json = dict[str, Any]
T = TypeVar("T")


def until(condition: Callable[[], T], seconds: float = WAIT) -> T:
    """Wait for something that gives no event, such as another process's file. Returns what it found."""
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "it never happened"
        time.sleep(min(0.25, max(0.02, waited / 40)))  # Looking costs CPU that other tests need.
    return found


@dataclass
class Outcome:
    reply: Json
    messages: list[Json] = field(default_factory=list)

    def of(self, kind: str) -> list[Json]:
        return [message["content"] for message in self.messages if message["msg_type"] == kind]

    def stream(self, name: str) -> str:
        return "".join(content["text"] for content in self.of("stream") if content["name"] == name)

    @property
    def stdout(self) -> str:
        return self.stream("stdout")

    @property
    def stderr(self) -> str:
        return self.stream("stderr")

    @property
    def value(self) -> str | None:
        return next((content["data"]["text/plain"] for content in self.of("execute_result")), None)

    @property
    def shown(self) -> str:
        return "\n".join(content["data"].get("text/plain", "") for content in self.of("display_data"))

    @property
    def error(self) -> str | None:
        return f"{self.reply['ename']}: {self.reply['evalue']}" if self.reply["status"] == "error" else None


class Notebook:
    """`with Notebook(folder, provider="subprocess") as notebook:`. `stock=True` gives plain ipykernel."""

    def __init__(
        self,
        folder: str | Path,
        provider: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        stock: bool = False,
        python: str | Path = sys.executable,
    ) -> None:
        self.folder = Path(folder)
        self._env = {**os.environ, **({"FABRIC_PROVIDER": provider} if provider else {}), **(env or {})}
        module = ["-m", "ipykernel_launcher"] if stock else ["-P", "-m", "fabric_kernel.kernel"]
        if stock:
            self._env["IPYTHONDIR"] = str(Path(self._env["FABRIC_HOME"], "ipython"))
        self.manager: Any = KernelManager()
        self.manager._kernel_spec = KernelSpec(
            argv=[str(python), *module, "-f", "{connection_file}"],
            language="python",
            interrupt_mode="message",
        )
        self._outputs: dict[str, list[Json]] = {}
        self._replies: dict[str, Json] = {}
        self._ports = contextlib.ExitStack()

    def launch(self) -> None:
        """Start the kernel without waiting for it."""
        if sys.platform == "linux" and "kernel_provisioner" not in self.manager.kernel_spec.metadata:
            self._reserve_ports()
        self.manager.start_kernel(cwd=str(self.folder), env=self._env)
        self.client = self.manager.client()
        self.client.start_channels()

    def _reserve_ports(self) -> None:
        """Jupyter picks free ports and lets go of them, so another process may get one before the kernel.

        Linux hands out no port that is bound, but lets the kernel listen on one that is bound like this.
        """
        self.manager.cache_ports = False
        for name in port_names:
            holder = self._ports.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind((self.manager.ip, 0))
            setattr(self.manager, name, holder.getsockname()[1])

    def __enter__(self) -> Notebook:
        self.launch()
        self.client.wait_for_ready(WAIT)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._ports:
            self.client.stop_channels()
            if self.manager.has_kernel:
                self.manager.shutdown_kernel(now=not self.manager.is_alive())

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.manager.provisioner.pid)

    def restart(self) -> None:
        self.manager.restart_kernel()
        # The first wait takes the old kernel's last messages for a sign that IOPub is connected again.
        self.client.wait_for_ready(WAIT)
        self.client.wait_for_ready(WAIT)

    def send(self, code: str, **options: Any) -> str:
        return self.client.execute(code, **options)

    def request(
        self, kind: str, content: Json, channel: str = "shell", buffers: list[bytes] | None = None
    ) -> str:
        message = self.client.session.msg(kind, content)
        self.client.session.send(getattr(self.client, f"{channel}_channel").socket, message, buffers=buffers)
        return message["header"]["msg_id"]

    def outputs(self, request: str, enough: Callable[[Json], bool]) -> list[Json]:
        """The IOPub messages of a request, once one of them satisfies `enough`."""
        found = self._outputs.setdefault(request, [])
        done = any(map(enough, found))
        while not done:
            message = self.client.get_iopub_msg(timeout=WAIT)
            self._outputs.setdefault(parent := message["parent_header"].get("msg_id"), []).append(message)
            done = parent == request and enough(message)
        return found

    def await_text(self, request: str, text: str) -> None:
        self.outputs(
            request, lambda message: text in str(message["content"]) and "code" not in message["content"]
        )

    def finish(self, request: str, channel: str | None = "shell") -> Outcome:
        messages = self.outputs(request, lambda message: message["content"].get("execution_state") == "idle")
        while channel and request not in self._replies:
            reply = getattr(self.client, f"get_{channel}_msg")(timeout=WAIT)
            self._replies[reply["parent_header"]["msg_id"]] = reply["content"]
        return Outcome(self._replies.pop(request, {}), list(messages))

    def attempt(self, code: str, **options: Any) -> Outcome:
        return self.finish(self.send(code, **options))

    def run(self, code: str, **options: Any) -> Outcome:
        outcome = self.attempt(code, **options)
        assert outcome.reply["status"] == "ok", "\n".join(
            [outcome.stderr, *outcome.reply.get("traceback", ())]
        )
        return outcome

    def value(self, expression: str) -> str | None:
        return self.run(expression).value

    def error(self, code: str) -> str:
        outcome = self.attempt(code)
        assert outcome.error, f"{code} did not fail"
        return outcome.error

    def fabric(self, line: str) -> Json:
        """The JSON result of a `%fabric` line."""
        return json.loads(self.run(f"%fabric --json {line}").stdout)
