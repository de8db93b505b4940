"""The stock ipykernel, with what a relay needs: counts set from outside, and Fabric's operations."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from ipykernel.zmqshell import ZMQInteractiveShell
from IPython.core.error import UsageError
from traitlets.config import Config

from fabric_kernel.agent.files.current_folder import CurrentFolder
from fabric_kernel.agent.files.removal_log import RemovalLog
from fabric_kernel.agent.files.witness import Witness
from fabric_kernel.agent.kernel import debugger, simple_cells
from fabric_kernel.agent.kernel.large_text import quicker
from fabric_kernel.agent.kernel.late_debugger import LateDebugger, debugger_put_off
from fabric_kernel.agent.kernel.operations import REQUEST, Operations
from fabric_kernel.agent.kernel.throttle import pace
from fabric_kernel.agent.packages import kernel as packages_kernel
from fabric_kernel.common import fork, state
from fabric_kernel.common.errors import describe_failure
from fabric_kernel.common.layout import Layout
from fabric_kernel.common.wire.jupyter import ANNOUNCE_WIDGETS

_CONTROL_END_SECONDS = 2


class RelayedKernel(IPythonKernel):
    operations: Operations
    witness: Witness
    removals: RemovalLog | None = None
    current_folder: CurrentFolder | None = None
    _last_request: dict[str, Any] = {}
    _simply_bound: list[str] | None = None
    _beginning: str | None = None
    """The id of the cell whose own code has yet to begin."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shell_handlers[REQUEST] = self._operate
        self.control_handlers[ANNOUNCE_WIDGETS] = self._announce_widgets
        # The debugger steps over these, as it does over ipykernel's own.
        getattr(self, "_kernel_modules", []).append(str(Path(__file__).parents[2] / "**"))
        run_code = self.shell.run_code

        def run_unless_interrupted(*arguments: Any, **keywords: Any) -> Any:
            """IPython goes on to the cell's code when an interrupt lands in a `pre_run_cell` hook."""
            if self._beginning and threading.current_thread() is threading.main_thread():
                cell, self._beginning = self._beginning, None
                self._stop_if_interrupted(cell)
            return run_code(*arguments, **keywords)

        self.shell.run_code = run_unless_interrupted

    def set_parent(self, ident: Any, parent: dict[str, Any], channel: str = "shell") -> None:
        super().set_parent(ident, parent, channel)
        if parent.get("header", {}).get("msg_type") == REQUEST:
            # What threads and subprocesses print goes to the newest request, and an operation's is dropped.
            contextvars.copy_context().run(self.shell.set_parent, self._last_request)
        elif channel == "shell" and parent.get("header", {}).get("session") != "agent":
            self._last_request = parent

    async def _operate(self, stream: Any, ident: Any, request: dict[str, Any]) -> None:
        try:
            with debugger.untraced():
                self._mend_current_folder()
                outcome = self.operations.run(**request["content"])
                _ignore_interrupts()
        except KeyboardInterrupt:
            outcome = {"error": "The work was interrupted."}
        except Exception as error:  # The agent would wait for the reply for ever.
            outcome = describe_failure(error)
        self.session.send(stream, "fabric_reply", outcome, request, ident)

    async def _announce_widgets(self, stream: Any, ident: Any, request: dict[str, Any]) -> None:
        if "ipywidgets" in sys.modules:
            from fabric_kernel.agent.kernel.widgets import announce_widgets

            announce_widgets()
        self.session.send(stream, "fabric_reply", {}, request, ident)

    def finish_metadata(self, *arguments: Any) -> Any:
        """The reply follows. ipykernel puts its own handler back after that."""
        _ignore_interrupts()
        return super().finish_metadata(*arguments)

    def pre_handler_hook(self) -> None:
        """An interrupt between here and `execute_request` would leave a cell without its reply."""
        if self.get_parent("shell").get("header", {}).get("msg_type") == "execute_request":
            self.saved_sigint_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        else:
            super().pre_handler_hook()

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        """Every cell gets one reply, wherever an interrupt lands."""
        if parent["header"].get("subshell_id"):
            # The notebook's own cell may be running, and the observers of files and names are its own.
            self._continue_at(parent["metadata"].pop("fabric")["count"])
            await super().execute_request(stream, ident, parent)
            return
        try:
            _on_interrupt(signal.default_int_handler)
            self._beginning = parent["header"]["msg_id"]
            self._stop_if_interrupted(parent["header"]["msg_id"])
            await self._execute(stream, ident, parent)
        except KeyboardInterrupt:
            _ignore_interrupts()
            error = {"ename": "KeyboardInterrupt", "evalue": "", "traceback": ["KeyboardInterrupt"]}
            self.session.send(self.iopub_socket, "error", error, parent)
            self.session.send(stream, "execute_reply", {"status": "error", **error}, parent, ident)
        finally:
            self._beginning = None

    def _stop_if_interrupted(self, cell: str) -> None:
        if self.operations.was_interrupted(cell):
            _ignore_interrupts()  # The signal may still be on its way.
            raise KeyboardInterrupt

    async def do_debug_request(self, request: dict[str, Any]) -> Any:
        """Every request gets a reply, even one about a variable of an earlier kernel."""
        try:
            if isinstance(late := getattr(self, "debugger", None), LateDebugger):
                late.replace_in(self)
            return await super().do_debug_request(request)
        except Exception as error:
            asked = {"request_seq": request.get("seq"), "command": request.get("command")}
            return {"type": "response", "success": False, "message": repr(error), "body": {}, **asked}

    async def _execute(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        fork.note_kernels_own()
        wishes = parent["metadata"].pop("fabric", {})
        parent["content"]["code"] = debugger.without_import(parent["content"]["code"])
        if wishes.get("step") and not parent["content"].get("user_expressions"):
            self._simply_bound = simple_cells.names_bound_by(parent["content"]["code"], self.shell.user_ns)
        if wishes.get("charts"):
            from fabric_kernel.agent.kernel.charts import describe_figures

            describe_figures(self.shell)
        if "count" in wishes:
            self._continue_at(wishes["count"])
        witness = self.witness.of_cell(parent["content"]["code"], self.shell.user_ns)
        with witness, contextlib.ExitStack() as stack:
            self._mend_current_folder()
            stack.callback(self._mend_current_folder)
            if self.removals:
                stack.enter_context(self.removals.around_cell(parent["content"]["code"]))
            if wishes.get("partial"):
                stack.enter_context(self._hiding_last_value())
            if "cell" in wishes:
                stack.enter_context(
                    debugger.named_after(self.shell, parent["content"]["code"], wishes["cell"])
                )
            await super().execute_request(stream, ident, parent)

    def _mend_current_folder(self) -> None:
        if self.current_folder:
            self.current_folder.mend()

    def _continue_at(self, count: int) -> None:
        """Cells ran elsewhere, or were Fabric's own: keep `In[n]` the input of cell n."""
        self.shell.execution_count = count
        history = self.shell.history_manager
        for inputs in (history.input_hist_parsed, history.input_hist_raw):
            inputs[count:] = []
            inputs += [""] * (count - len(inputs))

    @contextlib.contextmanager
    def _hiding_last_value(self) -> Iterator[None]:
        usual = self.shell.ast_node_interactivity
        if usual in ("last_expr", "last_expr_or_assign", "last"):
            self.shell.ast_node_interactivity = "none"
        try:
            yield
        finally:
            if self.shell.ast_node_interactivity == "none":
                self.shell.ast_node_interactivity = usual

    # The host has announced the cell already, so these two would only be dropped on the way.

    def _publish_execute_input(self, *_: Any) -> None:
        pass

    def _publish_status(self, status: str, channel: str, parent: Any = None) -> None:
        request = parent or self.get_parent(channel)
        if request.get("header", {}).get("msg_type") != "execute_request":
            super()._publish_status(status, channel, parent)
        elif status != "busy":
            names = None
            if not request["header"].get("subshell_id"):
                names, self._simply_bound = self._simply_bound, None
            bindings = None if names is None else simple_cells.bindings_of(names, self.shell.user_ns)
            self.session.send(
                self.iopub_socket,
                "status",
                {"execution_state": status},
                parent=request,
                ident=self._topic("status"),
                metadata={} if bindings is None else {"bindings": bindings},
            )


def _ignore_interrupts() -> None:
    _on_interrupt(signal.SIG_IGN)


def _on_interrupt(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)


def _misplaced_magic(line: str, cell: str | None = None) -> NoReturn:
    raise UsageError(
        "%fabric runs only in a notebook, with its %, on a line of its own at the top level of a cell. Move "
        "it out of any block, function or other magic; in place of run_code, use the Sandbox's methods."
    )


def _connect_info(line: str) -> None:
    """Says how to connect another client. The sandbox's own sockets can't be reached from outside it."""
    if name := os.environ.get("FABRIC_CONNECTION_FILE"):
        print(f"On the computer where Jupyter runs, connect with:\n    jupyter <app> --existing {name}")
    else:
        print("Only a Fabric kernel that Jupyter has started takes other clients.")


def _await_setup() -> dict[str, Any]:
    setup = json.loads(sys.stdin.buffer.read())
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.environ.update(setup["env"])
    os.chdir(setup["folder"])
    return setup


def main() -> None:
    setup = _await_setup()
    connection_file = setup["connection_file"]
    sys.argv = [os.path.join(os.path.dirname(__file__), "ipykernel_launcher.py"), "-f", connection_file]
    layout = Layout(**setup["layout"])
    config = Config()
    config.HistoryManager.hist_file = ":memory:"
    # The host puts output before the reply, which is all that this pause is for.
    config.Kernel._execute_sleep = 0.0
    app = IPKernelApp.instance(kernel_class=RelayedKernel, config=config)
    # On the class, since the user's profile may load Fabric's extension while the shell is being made.
    ZMQInteractiveShell.is_fabric_sandbox = True
    with debugger_put_off():
        app.initialize(sys.argv[1:])
    if "orjson" not in sys.modules:  # Where that is installed, Jupyter packs with it.
        app.session.pack = quicker(app.session.pack)
    shell = app.shell
    packages_kernel.set_up(shell)
    shell.register_magic_function(_misplaced_magic, "line_cell", "fabric")
    shell.register_magic_function(_connect_info, "line", "connect_info")
    app.kernel.operations = Operations(shell, layout, *setup["pipes"])
    app.kernel.witness = Witness(layout)
    if layout.may_be_purged:
        app.kernel.removals, app.kernel.current_folder = RemovalLog(layout), CurrentFolder(layout.workspace)
        app.kernel.removals.observe_this_process()
    state.track(shell, layout.workspace, setup["secret_names"])
    pace(sys.stdout, shell)
    pace(sys.stderr, shell)
    gc.freeze()  # Or the first cell would pay for a look at all that was imported.
    gc.enable()
    app.start()
    if app.control_thread and app.control_thread.is_alive():
        # It still publishes the shutdown's status, and would block for good if IOPub ended meanwhile.
        app.control_thread.stop()
        app.control_thread.join(_CONTROL_END_SECONDS)
