"""The base of stand-ins that speak HTTP."""

import contextlib

from aiohttp import web

from tests.support.standins.service import Refusal, StandIn


def bearer(request):
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def drop_connection(request):
    if request.transport:
        request.transport.abort()


class HttpStandIn(StandIn):
    def routes(self):
        raise NotImplementedError

    def authorize(self, request):
        raise NotImplementedError

    def error_body(self, refusal, request):
        raise NotImplementedError

    @contextlib.asynccontextmanager
    async def serve(self, listener):
        @web.middleware
        async def guard(request, handler):
            try:
                self.authorize(request)
                return await handler(request)
            except Refusal as refusal:
                limited = refusal.status == 429 and self.seconds_between_creates
                headers = {"Retry-After": str(self.seconds_between_creates)} if limited else {}
                body = self.error_body(refusal, request)
                return web.json_response(body, status=refusal.status, headers=headers)
            except ConnectionError:
                return web.Response(status=499)
            except Exception as error:
                self.bugs.append(f"{request.method} {request.path}: {error!r}")
                raise

        app = web.Application(middlewares=[guard], client_max_size=8 << 20)
        app.add_routes(self.routes())
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        tls = self.authority.context_for("127.0.0.1") if self.scheme == "https" else None
        await web.SockSite(runner, listener, ssl_context=tls).start()
        yield
        await runner.cleanup()

    def created(self, request, body, status):
        if self.loses_reply():
            drop_connection(request)
        return web.json_response(body, status=status)

    async def stream(self, request, box, content_type, pieces):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        with box.stream(lambda: drop_connection(request)):
            await response.prepare(request)
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    await response.write(piece)
        return response
