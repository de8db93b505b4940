"""The bridge Worker of Cloudflare's Sandbox SDK 0.12, as its source reads."""

import json
import re

from aiohttp import web

from tests.support.standins.commands import Terminal, start_once
from tests.support.standins.http import HttpStandIn, bearer, drop_connection
from tests.support.standins.service import KEY, Refusal


class CloudflareStandIn(HttpStandIn):
    quota_refusal = Refusal(503, "instance limit reached", "capacity_exceeded")
    fails_to_start = False

    def __init__(self):
        super().__init__()
        self.sessions = {}

    def environment(self):
        return {"CLOUDFLARE_SANDBOX_API_KEY": KEY, "CLOUDFLARE_SANDBOX_WORKER_URL": self.url}

    def routes(self):
        return [
            web.post("/v1/sandbox/{id}/exec", self.run),
            web.get("/v1/sandbox/{id}/pty", self.terminal),
            web.delete("/v1/sandbox/{id}", self.destroy),
        ]

    def authorize(self, request):
        if not re.fullmatch("[a-z2-7]{1,128}", request.match_info["id"]):
            raise Refusal(400, "Invalid sandbox ID format")
        self.admit(request.match_info.handler.__name__, bearer(request))

    def error_body(self, refusal, request):
        return {"error": refusal.message, "code": refusal.code}

    def container(self, request):
        """Any call but a deletion starts one."""
        box = self.boxes.get(name := request.match_info["id"])
        if not (box and box.exists):
            box = self.new_box({}, {}, name)
            if self.loses_reply():
                drop_connection(request)
        box.expire_in(600)
        return box

    async def run(self, request):
        argv, box = (await request.json())["argv"], self.container(request)
        code = await (await start_once(box, ["false"] if self.fails_to_start else argv)).wait()
        event = json.dumps({"exit_code": code}, separators=(",", ":"))
        return web.Response(text=f"event: exit\ndata: {event}\n\n", content_type="text/event-stream")

    async def terminal(self, request):
        box, session = self.container(request), request.query.get("session")
        if session not in self.sessions:
            self.sessions[session] = await Terminal.start(box, request.query.get("shell", "bash"))
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_json({"type": "ready"})
        return await self.sessions[session].serve(request, box, socket, binary=True)

    async def destroy(self, request):
        if box := self.boxes.get(request.match_info["id"]):
            box.end()
        return web.Response(status=204)
