"""The clients of httpx and aiohttp, on which most APIs' own stand. They take up the next machine's proxy."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from itertools import chain
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds.instances import add_attributes, new_instance
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, kind_name, reducer

_POOLS = [f"httpcore{fork}.{kind}ConnectionPool" for fork in ("", "2") for kind in ("", "Async")]
_CLIENTS = [f"httpx{fork}.{kind}Client" for fork in ("", "2") for kind in ("", "Async")]
# A context does not tell whether it holds a certificate of the client's own.
_OWN_CERTIFICATE = re.compile(r"load_cert_chain|\bcert\s*=")


@builder
def new_tls_context(library: str, verify: bool) -> Any:
    return importlib.import_module(library).create_ssl_context(verify=verify)


@builder
def use_these_proxies(client: Any, library: str, name: str, http2: bool) -> None:
    blank = getattr(importlib.import_module(library), name)
    client._mounts = blank(verify=client._transport._pool._ssl_context, http2=http2)._mounts


def _with(value: Any, **replaced: Any) -> Recipe:
    attributes = chain.from_iterable((vars(value) | replaced).items())
    return Recipe(new_instance, type(value), steps=[(add_attributes, *attributes)])


def _settings(context: Any) -> tuple[Any, ...]:
    try:
        authorities = frozenset(context.get_ca_certs(binary_form=True))
    except NotImplementedError:  # truststore's, which asks the system.
        authorities = frozenset()
    return type(context), context.check_hostname, context.minimum_version, authorities


@functools.cache
def _usual_settings(library: str, verify: bool) -> tuple[Any, ...]:
    return _settings(new_tls_context(library, verify))


@reducer(*_POOLS, subclasses=True)
def _pool(saving: Saving, pool: Any) -> Recipe | None:
    library = kind_name(type(pool)).partition(".")[0].replace("httpcore", "httpx")
    if (context := pool._ssl_context) is None or library not in sys.modules:
        return None
    verify = bool(context.verify_mode)
    has_certificate = any(_OWN_CERTIFICATE.search(text) for _, text in saving.session.sources)
    if has_certificate or _settings(context) != _usual_settings(library, verify):
        raise Unmovable("an HTTP client with TLS settings of its own")
    return _with(pool, _ssl_context=Recipe(new_tls_context, library, verify), _connections=[], _requests=[])


@reducer(*_CLIENTS, subclasses=True)
def _client(saving: Saving, client: Any) -> Recipe | None:
    """A client reads the proxy variables only once, and each machine has its own."""
    pool = getattr(vars(client).get("_transport"), "_pool", None)
    if kind_name(type(pool)) not in _POOLS or pool is None or pool._uds or not client.trust_env:
        return None
    if {each.pattern for each in client._mounts} != client._get_proxy_map(None, True).keys():
        return None
    base = next(name for name in map(kind_name, type(client).__mro__) if name in _CLIENTS)
    recipe = _with(client, _mounts={})
    recipe.steps.append((use_these_proxies, *base.split("."), pool._http2))
    return recipe


@builder
def this_event_loop() -> Any:
    return importlib.import_module("asyncio").get_event_loop()


@builder
def new_aiohttp_connector(dns_seconds: float | None) -> Any:
    return importlib.import_module("aiohttp").TCPConnector(loop=this_event_loop(), ttl_dns_cache=dns_seconds)


@builder
def aiohttp_reads_proxies(did_before: bool) -> bool:
    """In a sandbox with Fabric's proxy, that is the default."""
    defaults = importlib.import_module("aiohttp").ClientSession.__init__.__kwdefaults__
    return did_before or bool(defaults["trust_env"])


@reducer("aiohttp.ClientSession")
def _aiohttp_session(saving: Saving, session: Any) -> Recipe:
    reads_proxies = Recipe(aiohttp_reads_proxies, session.trust_env)
    return _with(session, _loop=Recipe(this_event_loop), _trust_env=reads_proxies)


@reducer("aiohttp.CookieJar", "aiohttp.DummyCookieJar")
def _aiohttp_cookies(saving: Saving, jar: Any) -> Recipe:
    return _with(jar, _loop=Recipe(this_event_loop))


@reducer("aiohttp.TCPConnector")
def _aiohttp_connector(saving: Saving, connector: Any) -> Recipe:
    held = vars(connector)
    own_parts = held.get("_local_addr_infos") or held.get("_socket_factory")
    if type(held["_ssl"]) is not bool or own_parts or not held.get("_resolver_owner", True):
        raise Unmovable("an HTTP client with TLS or network settings of its own")
    settings = {name: value for name, value in held.items() if isinstance(value, int | float)}
    attributes = chain.from_iterable(settings.items())
    return Recipe(new_aiohttp_connector, held["_cached_hosts"]._ttl, steps=[(add_attributes, *attributes)])
