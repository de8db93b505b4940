"""Where an editable install keeps its code."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Iterator

from fabric_kernel.common.packages.interpreter import list_folder, path_lines

_BESIDE_THE_CODE = {"tests", "test", "docs", "examples", "benchmarks", "setup", "conftest", "noxfile"}
_NEVER_COPIED = re.compile(r"\..*|__pycache__|node_modules|id_(rsa|ecdsa|ed25519)|.*\.(pyc|key|ipynb)")


def find_sources(name: str, own_files: list[str], folders: list[str], declared: list[str]) -> dict[str, str]:
    """Module names and their paths, from a distribution's `.pth` files or its import hook."""
    sources: dict[str, str] = {}
    for file in own_files:
        if file.endswith(".pth"):
            folders = [*folders, *path_lines(file)]
        elif file.endswith(".py") and "editable" in os.path.basename(file):
            sources |= _mapped_by_hook(file)
    for folder in folders:
        for entry in list_folder(folder):
            module, path = entry.removesuffix(".py"), os.path.join(folder, entry)
            is_code = entry != module or os.path.exists(os.path.join(path, "__init__.py"))
            namespace = os.path.isdir(path) and f"{name}-".startswith(f"{module.lower().replace('_', '-')}-")
            guessed = (is_code or namespace) and module not in _BESIDE_THE_CODE
            if module.isidentifier() and (module in declared if declared else guessed):
                sources[module] = path
    return {module: path for module, path in sources.items() if os.path.exists(path)}


def walk(sources: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each file's name in an ordinary install, and its path. Links and hidden files stay behind."""
    for module, source in sorted(sources.items()):
        top = module.replace(".", "/")
        if not os.path.isdir(source):
            yield f"{top}.py", source
        for parent, folders, files in os.walk(source):
            folders[:] = sorted(name for name in folders if not _NEVER_COPIED.fullmatch(name))
            inside = top + parent[len(source) :].replace(os.sep, "/")
            for name in sorted(files):
                path = os.path.join(parent, name)
                if not _NEVER_COPIED.fullmatch(name) and os.path.isfile(path) and not os.path.islink(path):
                    yield f"{inside}/{name}", path


def stamp(path: str) -> tuple[int, int]:
    """A file's size and time, or zeros if it is gone."""
    try:
        facts = os.stat(path)
    except OSError:
        return 0, 0
    return facts.st_size, facts.st_mtime_ns


def _mapped_by_hook(file: str) -> dict[str, str]:
    """Reads the hooks of setuptools and of the `editables` library."""
    with contextlib.suppress(OSError, ValueError, SyntaxError), open(file, encoding="utf-8") as source:
        text = source.read()
        mapping = dict(map(ast.literal_eval, re.findall(r"\.map_module(\(.*\))", text)))
        for literal in re.findall(r"^MAPPING\b[^=]*= *(\{.*\})$", text, re.M):
            mapping |= ast.literal_eval(literal)
        paths = {module: path.removesuffix(f"{os.sep}__init__.py") for module, path in mapping.items()}
        return {module: path if os.path.exists(path) else f"{path}.py" for module, path in paths.items()}
    return {}
