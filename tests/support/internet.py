"""A made-up internet of two network namespaces, from which nothing else can be reached.

`python -m tests.support.internet FOLDER COMMAND...` runs the command on "this computer". The other namespace
serves HTTP on port 80, HTTPS on port 443 and a company's proxy on port 3128, for all of `HOSTS`.
"""

import asyncio
import base64
import contextlib
import gzip
import os
import subprocess
import sys
from pathlib import Path

from tests.support.sshd import Sshd
from tests.support.wheelhouse import make_wheel

SERVER, PRIVATE_SERVER, THIS_COMPUTER = "11.0.0.2", "10.1.0.2", "11.0.0.1"
HOSTS = {
    **dict.fromkeys(("api.test", "other.test", "cdn.wild.test"), SERVER),
    "private.test": PRIVATE_SERVER,
    **dict.fromkeys(("localhost", "back.test", "back.wild.test"), "127.0.0.1"),
}
_REPOSITORY = Path(__file__).parents[2]


def run_inside(folder, *command, **options):
    own = [sys.executable, "-m", __name__, folder, *command]
    as_root = [] if os.getuid() == 0 else ["--map-root-user"]
    return subprocess.run(["unshare", "--net", "--mount", *as_root, *own], cwd=_REPOSITORY, **options)


@contextlib.contextmanager
def offline_server():
    """An SSH server whose programs have only a loopback of their own, like a cluster's compute node."""
    with Sshd() as host:
        login = host.folder / "login"
        apart = "unshare -rn sh -c 'PATH=/usr/sbin:/usr/bin ip link set lo up; exec \"$@\"' -"
        login.write_text(login.read_text().replace('exec "$SHELL"', f'exec {apart} "$SHELL"'))
        yield host


def _application(folder):
    from aiohttp import web

    arrived = asyncio.Event()

    async def seen(request):
        """Reversed, so that the proxy does not recognise a secret in it."""
        said = request.headers.get("Authorization", "")
        if said.startswith("Basic "):
            said = base64.b64decode(said[6:]).decode()
        return web.Response(text=said[::-1] + (await request.text())[:20])

    async def echo(request):
        said = request.headers["Authorization"]
        if "gzip" in request.query:
            return web.Response(body=gzip.compress(said.encode()), headers={"Content-Encoding": "gzip"})
        await (answer := web.StreamResponse(headers={"X-Echo": said})).prepare(request)
        for letter in said:
            await answer.write(letter.encode())
        return answer

    async def events(request):
        await (answer := web.StreamResponse()).prepare(request)
        await answer.write(b"data: first\n\n")
        await arrived.wait()
        await answer.write(b"data: second\n\n")
        return answer

    async def confirm(request):
        arrived.set()
        return web.Response()

    async def socket(request):
        await (talk := web.WebSocketResponse()).prepare(request)
        said = request.headers.get("Authorization", "")
        async for message in talk:
            await talk.send_str(f"{said} {said[::-1]} {message.data}")
        return talk

    async def redirect(request):
        raise web.HTTPFound(request.query["to"])

    async def repository(request):
        if "Authorization" not in request.headers:
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": 'Basic realm="git"'})
        return web.Response(text=f"{'1' * 40}\trefs/heads/{(await seen(request)).text.split(':')[0]}\n")

    async def zeros(request):
        answer = web.StreamResponse()
        answer.content_length = (megabytes := int(request.query["mb"])) * 10**6
        await answer.prepare(request)
        for _ in range(megabytes):
            await answer.write(bytes(10**6))
        return answer

    application = web.Application()
    for handler in (seen, echo, events, confirm, socket, redirect, zeros):
        application.router.add_route("*", f"/{handler.__name__}", handler)
    application.router.add_get("/repository/info/refs", repository)
    make_wheel(folder / "index" / "tiny", "tiny", "1.0")
    application.router.add_static("/simple", folder / "index", show_index=True)
    return application


async def _company_proxy(reader, writer):
    """Asks for a login, and leads every tunnel to this server, even one for a name that nobody else knows."""

    async def copy(source, destination):
        while data := await source.read(1 << 16):
            destination.write(data)
        destination.close()

    if base64.b64encode(b"ada:pw") in await reader.readuntil(b"\r\n\r\n"):
        server = await asyncio.open_connection(SERVER, 443)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(copy(reader, server[1]), copy(server[0], writer))
    writer.close()


async def _serve(folder):
    from aiohttp import web

    from fabric_kernel.proxy.authority import Authority

    authority = Authority(folder / "authority.pem")
    (folder / "trusted.pem").write_text(authority.certificate)
    context = authority.context_for("api.test")
    context.sni_callback = lambda tls, name, _: setattr(tls, "context", authority.context_for(name or SERVER))
    await (runner := web.AppRunner(_application(folder))).setup()
    await web.TCPSite(runner, "0.0.0.0", 80).start()
    await web.TCPSite(runner, "0.0.0.0", 443, ssl_context=context).start()
    async with await asyncio.start_server(_company_proxy, "0.0.0.0", 3128):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


def _main(folder, command):
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this namespace has a network"
    (folder / "hosts").write_text("".join(f"{address} {name}\n" for name, address in HOSTS.items()))
    (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    serve = ["unshare", "--net", sys.executable, "-m", "tests.support.internet", folder]
    with subprocess.Popen(serve, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == b"ready\n"
        there = f"nsenter --net --target {server.pid}"
        script = f"""
            for name in hosts resolv.conf; do mount --bind "$0/$name" /etc/$name; done
            ip link add here type veth peer name there netns {server.pid}
            ip address add {THIS_COMPUTER}/24 dev here
            for device in lo here; do ip link set $device up; done
            for address in {SERVER} {PRIVATE_SERVER}; do {there} ip address add $address/24 dev there; done
            for device in lo there; do {there} ip link set $device up; done
            ip route add default via {SERVER}
        """
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        subprocess.run(
            ["sh", "-ec", script, folder], check=True, env=env | {"PATH": f"{env['PATH']}:/usr/sbin"}
        )
        trusted = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
        env |= dict.fromkeys(trusted, str(folder / "trusted.pem"))
        return subprocess.run(
            command, env=env | {"FABRIC_HOME": str(folder / "home"), "MADE_UP_INTERNET": "1"}
        ).returncode


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(_main(Path(sys.argv[1]), sys.argv[2:]))
    asyncio.run(_serve(Path(sys.argv[1])))
