"""An image registry with one image, `tiny:1`. Run it on an engine's network: `registry.py HOST:PORT`."""

import gzip
import hashlib
import io
import json
import sys
import tarfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"


def _digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def _files():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("empty"))
    layer = gzip.compress(archive.getvalue())
    rootfs = {"type": "layers", "diff_ids": [_digest(archive.getvalue())]}
    config = json.dumps({"architecture": "amd64", "os": "linux", "config": {}, "rootfs": rootfs}).encode()

    def pointer(kind, data):
        return {"mediaType": f"application/vnd.docker.{kind}", "size": len(data), "digest": _digest(data)}

    parts = {
        "config": pointer("container.image.v1+json", config),
        "layers": [pointer("image.rootfs.diff.tar.gzip", layer)],
    }
    manifest = json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, **parts}).encode()
    return {
        "/v2/": b"{}",
        **{f"/v2/tiny/manifests/{name}": manifest for name in ("1", _digest(manifest))},
        **{f"/v2/tiny/blobs/{_digest(blob)}": blob for blob in (config, layer)},
    }


class Handler(BaseHTTPRequestHandler):
    files = _files()

    def handle(self):
        if self.rfile.peek(1)[:1].isalpha():  # Engines try TLS first.
            super().handle()

    def do_GET(self):
        unknown = b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
        body = self.files.get(self.path, unknown)
        self.send_response(404 if body is unknown else 200)
        self.send_header("Content-Type", _MANIFEST if b"schemaVersion" in body else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Docker-Content-Digest", _digest(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


if __name__ == "__main__":
    host, port = sys.argv[1].split(":")
    server = ThreadingHTTPServer((host, int(port)), Handler)
    print("listening", flush=True)
    server.serve_forever()
