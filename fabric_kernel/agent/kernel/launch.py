"""The script that the kernel's interpreter runs. Its setup arrives on stdin, as JSON.

It loads this package by its path, so that nothing else beside the package becomes importable.
"""

import atexit
import gc
import importlib.machinery
import importlib.util
import os
import sys


def keep_bytecode_in(cache: str) -> None:
    """uv installs no bytecode, and a read-only environment would be compiled again at every start."""
    loader = importlib.machinery.SourceFileLoader
    read, write = loader.get_data, loader.set_data

    def get_data(self: importlib.machinery.SourceFileLoader, path: str) -> bytes:
        try:
            return read(self, path)
        except FileNotFoundError:
            if not str(path).endswith(".pyc"):
                raise
        return read(self, f"{cache}{path}")

    def set_data(self: importlib.machinery.SourceFileLoader, path: str, data: bytes, **mode: int) -> None:
        is_writable = os.access(os.path.dirname(os.path.dirname(path)), os.W_OK)
        write(self, path if is_writable else f"{cache}{path}", data, **mode)

    loader.get_data, loader.set_data = get_data, set_data  # type: ignore[method-assign, assignment]


if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    # Imports make no garbage worth collecting, and looking for it is a tenth of the start.
    gc.disable()
    if sys.platform != "win32":  # There every folder passes for writable.
        keep_bytecode_in(os.path.join(sys.prefix, "bytecode"))
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("fabric_kernel", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["fabric_kernel"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fabric_kernel"])

    from fabric_kernel.agent.kernel.inner import main

    main()

    from ipykernel.connect import get_connection_file

    # This folder tells the agent to wait for the exit handlers. The last one registered runs first.
    atexit.register(os.mkdir, f"{get_connection_file()}.exiting")
