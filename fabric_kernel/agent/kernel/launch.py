"""The script that the kernel's interpreter runs. Arguments: a connection file, then a JSON setup.

It loads this package by its path, so that nothing else beside the package becomes importable.
"""

import gc
import importlib.util
import os
import sys

if __name__ == "__main__":
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    # Imports make no garbage worth collecting, and looking for it is a tenth of the start.
    gc.disable()
    package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    spec = importlib.util.spec_from_file_location("fabric_kernel", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["fabric_kernel"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fabric_kernel"])

    from fabric_kernel.agent.kernel.inner import main

    main()
