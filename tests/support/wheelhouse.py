"""Tiny wheels, and the settings that make the host and any sandbox install from them and nowhere else.

    with Wheelhouse(tmp_path / "wheels") as house:
        house.add("tiny", "1.0")
        house.use(monkeypatch)      # the host, subprocess and bubblewrap
        house.use_in(sshd.home)     # an SSH host or a stand-in's machine, through its pip.conf
        house.words                 # `--env ...` for any other target

A container without a network needs only `use`: the host fetches for it.
"""

import base64
import functools
import hashlib
import os
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fabric_kernel.config.target import EnvVar
from tests.support.needs import CACHE, missing


def kernel_wheels():
    """A folder with ipykernel's wheels for Python 3.12."""
    folder = CACHE / "wheels"
    return folder if (folder / "complete").exists() else missing("ipykernel's wheels")


def make_wheel(
    folder, name, version, files=None, *, requires=(), about=None, scripts=None, tag="py3-none-any"
):
    """By default it holds one package with a `__version__`. `about` is more metadata, or {} for none."""
    module = name.replace("-", "_")
    files = {f"{module}/__init__.py": f"__version__ = {version!r}\n"} if files is None else dict(files)
    about = {"Home-page": f"https://{name}.example"} if about is None else about
    fields = [("Metadata-Version", "2.1"), ("Name", name), ("Version", version), *about.items()]
    fields += [("Requires-Dist", requirement) for requirement in requires]
    info = f"{module}-{version}.dist-info"
    files[f"{info}/METADATA"] = "".join(f"{key}: {value}\n" for key, value in fields)
    files[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if scripts:
        lines = "".join(f"{script} = {call}\n" for script, call in scripts.items())
        files[f"{info}/entry_points.txt"] = f"[console_scripts]\n{lines}"
    record = "".join(f"{path},sha256={_hash(text)},{len(text.encode())}\n" for path, text in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n"
    Path(folder).mkdir(parents=True, exist_ok=True)
    path = Path(folder, f"{module}-{version}-{tag}.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def _hash(text):
    return base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")


class Wheelhouse:
    """A folder of wheels, served on loopback while in a `with` block. `asked` lists the paths requested."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.asked = []

    def __enter__(self):
        asked = self.asked

        class Handler(SimpleHTTPRequestHandler):
            def log_message(self, *_):
                asked.append(self.path)

            def end_headers(self):
                self.send_header("Cache-Control", "no-store")
                super().end_headers()

        self._server = ThreadingHTTPServer(
            ("127.0.0.1", 0), functools.partial(Handler, directory=self.folder)
        )
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def add(self, name, version, files=None, **details):
        return make_wheel(self.folder, name, version, files, **details)

    def add_kernel(self):
        for wheel in kernel_wheels().glob("*.whl"):
            (self.folder / wheel.name).symlink_to(wheel)

    @property
    def env(self):
        pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.url}
        return pip | {"UV_DEFAULT_INDEX": f"{self.url}no-index", "UV_FIND_LINKS": self.url}

    @property
    def options(self):
        """For `Target(env=...)`."""
        return tuple(EnvVar(name, value) for name, value in self.env.items())

    @property
    def words(self):
        return " ".join(f"--env {name}={value}" for name, value in self.env.items())

    def use(self, monkeypatch):
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)

    def use_in(self, home):
        settings = Path(home, ".config", "pip", "pip.conf")
        settings.parent.mkdir(parents=True, exist_ok=True)
        settings.write_text(f"[global]\nno-index = true\nfind-links = {self.url}\n")
