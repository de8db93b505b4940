"""Jupyter's own conformance tests, through the installed kernelspec."""

import os
import tempfile
from unittest import mock

import jupyter_kernel_test

from tests.support.notebook import WAIT


class TestFabric(jupyter_kernel_test.KernelTests):
    kernel_name = "fabric"
    language_name = "python"
    file_extension = ".py"
    code_hello_world = "print('hello, world')"
    code_stderr = "import sys; print('test', file=sys.stderr)"
    completion_samples = [
        {"text": "zi", "matches": {"zip"}},
        {"text": "%fabric hand", "matches": {"handoff"}},
    ]
    complete_code_samples = ["1", "print('hello')", "%fabric status", "def f(x):\n  return x\n\n\n"]
    incomplete_code_samples = ["print('''hello", "def f(x):\n  x"]
    invalid_code_samples = ["import = 7q"]
    code_page_something = "zip?"
    code_generate_error = "raise ValueError"
    code_execute_result = [{"code": "1+2+3", "result": "6"}]
    code_display_data = [
        {"code": "from IPython.display import HTML, display; display(HTML('<b>a</b>'))", "mime": "text/html"}
    ]
    code_history_pattern = "1?2*"
    supported_history_operations = ("tail", "search")  # Stock ipykernel fails "range" too.
    code_inspect_sample = "zip"
    code_clear_output = "from IPython.display import clear_output; clear_output()"

    @classmethod
    def setUpClass(cls):
        home = cls.enterClassContext(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        folder = cls.enterClassContext(tempfile.TemporaryDirectory())
        with mock.patch.dict(os.environ, FABRIC_HOME=home):
            cls.km, cls.kc = jupyter_kernel_test.start_new_kernel(kernel_name=cls.kernel_name, cwd=folder)
        # These tests give a message as little as 0.1 s, which a busy machine overruns.
        for channel in (cls.kc.shell_channel, cls.kc.iopub_channel):
            channel.get_msg = lambda timeout=None, get=channel.get_msg: get(timeout=WAIT)

    def flush_channels(self):
        """Up to the end of one more request, in place of waiting for a moment's silence."""
        request = self.kc.is_complete("")
        for channel, state in ((self.kc.shell_channel, None), (self.kc.iopub_channel, "idle")):
            while True:
                message = channel.get_msg()
                if message["msg_type"] != "iopub_welcome":  # Newer than the validator.
                    jupyter_kernel_test.validate_message(message)
                is_its = message["parent_header"].get("msg_id") == request
                if is_its and message["content"].get("execution_state") == state:
                    break
