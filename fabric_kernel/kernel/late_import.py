"""Lets `import asyncio` cost nothing until the package is first used."""

import importlib.util
import sys


def put_off(name: str) -> None:
    """For a package that one thread uses first. `LazyLoader` would load it at the next `import` of it."""
    spec = importlib.util.find_spec(name)
    if name in sys.modules or not (spec and spec.loader):
        return
    loader, package = spec.loader, importlib.util.module_from_spec(spec)
    # Without a path, importing one of its modules also comes to `load` first.
    path = vars(package).pop("__path__")

    def load(attribute: str) -> object:
        del vars(package)["__getattr__"]
        package.__path__ = path
        loader.exec_module(package)
        return getattr(package, attribute)

    vars(package)["__getattr__"] = load
    sys.modules[name] = package
