"""Makes aiohttp read the proxy variables, as other clients do unasked.

Every Python that a cell starts runs this, whatever its version, since its folder is on PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys


class AiohttpFinder:
    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "aiohttp.client" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module):  # type: ignore[no-untyped-def]
                execute(module)
                module.ClientSession.__init__.__kwdefaults__["trust_env"] = True

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, AiohttpFinder())
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
# The environment may have a module of this name too, which this one has hidden.
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize")
if hidden and hidden.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(sys.modules["sitecustomize"])
