"""The environment that leads HTTP clients to the proxy, with no change to their code."""

from __future__ import annotations

import json
import os
import re
import ssl
from collections.abc import Mapping

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "ws_proxy", "wss_proxy")
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "AWS_CA_BUNDLE", "HTTPLIB2_CA_CERTS", "CONDA_SSL_VERIFY"),
)
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
)
_CERTIFICATE = r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----"

# Node reads the proxy variables only since 22.21, and only when asked to.
_FOR_NODE = """
if (!process.allowedNodeEnvironmentFlags.has('--use-env-proxy') && process.env.https_proxy) {
  const http = require('http'), https = require('https'), net = require('net'), tls = require('tls');
  const proxy = new URL(process.env.https_proxy), bypass = (process.env.no_proxy || '').split(',');
  const login = 'Basic ' + Buffer.from(`${proxy.username}:${proxy.password}`).toString('base64');
  const isDirect = (host, port) => bypass.includes(host) || (host == proxy.hostname && port == proxy.port);
  const open = (host, port, done) => {
    if (isDirect(host, port)) {
      const socket = net.connect(port, host).once('error', done);
      return socket.once('connect', () => done(null, socket.off('error', done)));
    }
    const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
    http.request({
      method: 'CONNECT', path, headers: {host: path, 'proxy-authorization': login},
      createConnection: () => net.connect(proxy.port, proxy.hostname),
    }).on('error', done).on('connect', (answer, socket) => {
      if (answer.statusCode == 200) return done(null, socket);
      socket.destroy();
      done(new Error(answer.statusMessage));
    }).end();
  };
  for (const {Agent} of [http, https]) {
    const direct = Agent.prototype.createConnection;
    Agent.prototype.createConnection = function (options, done) {
      if (!done || options.socketPath || options.socket || isDirect(options.host, options.port))
        return direct.apply(this, arguments);
      open(options.host, options.port, (error, socket) => error ? done(error)
        : done(null, Agent == https.Agent ? direct.call(this, {...options, socket}) : socket));
    };
  }
  const connect = ({hostname, port, protocol}, done) => {
    const host = hostname.replace(/^\\[|\\]$/g, ''), isSecure = protocol == 'https:';
    open(host, port || (isSecure ? 443 : 80), (error, socket) => {
      if (error || !isSecure) return done(error, socket);
      const secure = tls.connect({socket, host, servername: net.isIP(host) ? undefined : host});
      secure.once('error', done).once('secureConnect', () => done(null, secure.off('error', done)));
    });
  };
  const fetch = globalThis.fetch;
  let dispatcher;
  if (fetch) globalThis.fetch = (resource, options) => {
    new Headers();  // Loads undici, which leaves its default dispatcher under this symbol.
    dispatcher ??= new globalThis[Symbol.for('undici.globalDispatcher.1')].constructor({connect});
    return fetch(resource, {dispatcher, ...options});
  };
}
"""


def own_proxies(env: Mapping[str, str]) -> dict[str, str]:
    found = {
        scheme: env.get(f"{scheme}_proxy") or env.get(f"{scheme.upper()}_PROXY")
        for scheme in ("http", "https", "no")
    }
    return {scheme: value for scheme, value in found.items() if value}


def environment(
    env: Mapping[str, str], folder: str, url: str, bypass: list[str], certificates: str
) -> dict[str, str]:
    """The variables to lay over `env`. The files that they name are written to `folder`."""
    os.makedirs(folder, exist_ok=True)
    added = dict.fromkeys(_PROXY_VARIABLES, url) | {"no_proxy": ",".join(bypass)}
    added |= {name.upper(): value for name, value in added.items()}
    script = json.dumps(_write(folder, "node.cjs", _FOR_NODE), ensure_ascii=False)
    added["NODE_OPTIONS"] = f"--require {script} {env.get('NODE_OPTIONS', '')}".strip()
    added["NODE_USE_ENV_PROXY"] = "1"
    python_path = [os.path.join(os.path.dirname(__file__), "python_path"), env.get("PYTHONPATH")]
    added["PYTHONPATH"] = os.pathsep.join(filter(None, python_path))
    if certificates:
        found = re.findall(_CERTIFICATE, "".join([*_trusted_so_far(env), certificates]))
        bundle = _write(folder, "certificates.pem", "\n".join(dict.fromkeys(found)) + "\n")
        added |= dict.fromkeys(_BUNDLE_VARIABLES, bundle)
    return added


def _trusted_so_far(env: Mapping[str, str]) -> list[str]:
    paths = [*map(env.get, _BUNDLE_VARIABLES), ssl.get_default_verify_paths().cafile, *_SYSTEM_BUNDLES]
    texts = []
    for path in sorted({os.path.realpath(path) for path in paths if path and os.access(path, os.R_OK)}):
        if os.path.isfile(path):
            with open(path, encoding="ascii", errors="ignore") as file:
                texts.append(file.read())
    return texts


def _write(folder: str, name: str, text: str) -> str:
    with open(path := os.path.join(folder, name), "w", encoding="utf-8") as file:
        file.write(text)
    return path
