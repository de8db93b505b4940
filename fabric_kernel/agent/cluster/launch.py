"""The script that a worker's interpreter runs. Like the kernel's, it loads this package by its path."""

import gc
import importlib.util
import os
import sys

if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    gc.disable()  # Imports make no garbage worth looking for.
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("fabric_kernel", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["fabric_kernel"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fabric_kernel"])

    from fabric_kernel.agent.kernel.launch import keep_bytecode_in

    keep_bytecode_in(os.path.join(sys.prefix, "bytecode"))

    from fabric_kernel.agent.cluster.worker import main

    main()
