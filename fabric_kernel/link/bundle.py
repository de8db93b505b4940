"""The agent's source as it travels, and the few lines that receive it."""

from __future__ import annotations

import functools
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent

_PRELUDE = """
import sys
if sys.version_info < (3, 10): sys.exit(97)
import gc
gc.disable()
import importlib.util, json, os
"""
_UNPACK = """
request = json.loads(sys.stdin.buffer.readline())
package = request.get("package")
if not package:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    home = request["home"] or os.path.join(cache, "fabric-kernel")
    try: os.makedirs(home, 0o700, True)
    except OSError:
        home = "/tmp/fabric-kernel-%d" % os.getuid()
        os.makedirs(home, 0o700, True)
    if os.stat(home).st_uid not in (0, os.getuid()): sys.exit(home + " belongs to another user")
    request["home"] = home = os.path.abspath(home)
    code = os.path.join(home, "agent", request["digest"])
    package = os.path.join(code, "fabric_kernel")
    if not os.path.isdir(package):
        if request.get("code") == "":
            print("\\n" + request["marker"], '{"lacks_code": true}', flush=True)
            request["code"] = sys.stdin.buffer.readline()
        if not request.get("code"): sys.exit(98)
        import base64, shutil, zlib
        draft = code + ".%d" % os.getpid()
        for name, text in json.loads(zlib.decompress(base64.b64decode(request["code"]))).items():
            path = os.path.join(draft, "fabric_kernel", name)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "w", encoding="utf-8") as file: file.write(text)
        try: os.rename(draft, code)
        except OSError: shutil.rmtree(draft)
"""
_IMPORT = """
spec = importlib.util.spec_from_file_location("fabric_kernel", os.path.join(package, "__init__.py"))
sys.modules["fabric_kernel"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from fabric_kernel.agent import connect
"""
RECEIVER = f"{_PRELUDE}{_UNPACK}{_IMPORT}connect.main(request)"
CODE_MISSING = 98


def agent_sources() -> list[Path]:
    modules = (path for folder in ("agent", "common") for path in (PACKAGE / folder).rglob("*.py"))
    return [PACKAGE / "__init__.py", *sorted(modules)]


@functools.cache
def bundle() -> tuple[str, str]:
    """The digest of the agent's source, and the source packed as text."""
    import base64
    import hashlib
    import json
    import zlib

    paths = agent_sources()
    sources = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in paths}
    packed = zlib.compress(json.dumps(sources).encode(), 3)
    return hashlib.sha256(packed).hexdigest()[:16], base64.b64encode(packed).decode()
