"""islo's control and compute APIs."""

import os

from aiohttp import web
from islo import types as models

from tests.support.standins.commands import start_once, text_of
from tests.support.standins.http import HttpStandIn, bearer
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

TOKEN = "standin-session-token"
CODES = {401: "AUTH_REQUIRED", 404: "SANDBOX_NOT_FOUND", 409: "SANDBOX_INVALID_STATE", 429: "RATE_LIMITED"}


def reply(model, body):
    model.model_validate(body)
    return web.json_response(body)


class IsloStandIn(HttpStandIn):
    quota_refusal = Refusal(402, "The plan allows 20 sandboxes", "BILLING_NOT_ALLOWED")
    fails_to_start = refuses_webhooks = False

    def __init__(self):
        super().__init__()
        self.webhooks = {}

    def environment(self):
        return {"ISLO_API_KEY": KEY, "ISLO_BASE_URL": self.url, "ISLO_COMPUTE_URL": self.url}

    def routes(self):
        return [
            web.post("/auth/token", self.log_in),
            web.post("/sandboxes", self.create),
            web.get("/sandboxes", self.list),
            web.get("/sandboxes/{id}", self.get),
            web.delete("/sandboxes/{id}", self.destroy),
            web.post("/sandboxes/{id}/{verb:pause|resume}", self.change),
            web.post("/sandboxes/{id}/exec", self.start),
            web.get("/sandboxes/{id}/exec/{job}", self.result),
            web.post("/sandboxes/{id}/files", self.upload),
            web.get("/sandboxes/{id}/files", self.download),
            web.post("/webhooks/incoming", self.add_webhook),
            web.get("/webhooks/incoming", self.list_webhooks),
            web.delete("/webhooks/incoming/{id}", self.delete_webhook),
            web.post("/receive/{id}", self.receive),
        ]

    def authorize(self, request):
        if not request.path.startswith(("/auth/", "/receive/")):
            self.admit(request.match_info.handler.__name__, KEY if bearer(request) == TOKEN else "")

    def error_body(self, refusal, request):
        return {
            "code": refusal.code or CODES.get(refusal.status, "INTERNAL_ERROR"),
            "message": refusal.message,
        }

    async def log_in(self, request):
        self.admit("log_in", (await request.json())["access_key"])
        return web.json_response({"session_token": TOKEN})

    def named(self, request):
        return self.box(request.match_info["id"])

    def describe(self, box):
        status = "failed" if self.fails_to_start else box.state
        return {"id": f"id-{box.id}", "name": box.id, "image": "image", "status": status, "created_at": "now"}

    async def create(self, request):
        wanted = await request.json()
        if wanted.get("image") == UNKNOWN_IMAGE:
            raise Refusal(400, "The image could not be pulled", "INVALID_REQUEST")
        if wanted["name"] in self.boxes:
            raise Refusal(409, "It exists", "SANDBOX_ALREADY_EXISTS")
        box = self.new_box(wanted, {}, wanted["name"])
        box.pauses_on_expiry = True
        box.expire_in(models.LifecyclePolicy.model_validate(wanted["lifecycle"]).pause_after_idle)
        return self.created(request, self.describe(box) | {"status": "starting"}, 201)

    async def list(self, request):
        matches = [box for box in self.boxes.values() if box.id.startswith(request.query["name_prefix"])]
        boxes, cursor = self.page(matches, {}, request.query.get("cursor"))
        counts = {"limit": 2, "offset": 0, "total": len(matches), "next_cursor": cursor}
        return reply(models.PaginatedSandboxResponse, {"items": [*map(self.describe, boxes)], **counts})

    async def get(self, request):
        return reply(models.SandboxResponse, self.describe(self.named(request)))

    async def destroy(self, request):
        self.named(request).end()
        return web.Response(status=204)

    async def change(self, request):
        getattr(self.named(request), request.match_info["verb"])()
        return await self.get(request)

    async def start(self, request):
        job = await start_once(self.named(request), (await request.json())["command"])
        return reply(models.ExecResponse, {"exec_id": job.id, "sandbox_id": "id", "status": "started"})

    async def result(self, request):
        job = self.box(request.match_info["id"], "running").jobs[request.match_info["job"]]
        state = {"exit_code": job.code, "status": "running" if job.code is None else "completed"}
        texts = {name: "" if job.code is None else text_of(job, name) for name in ("stdout", "stderr")}
        return reply(models.ExecResultResponse, {"exec_id": job.id, "truncated": False, **state, **texts})

    async def upload(self, request):
        part = await (await request.multipart()).next()
        self.write_file(self.named(request), request.query["path"], await part.read())
        return reply(models.FileUploadStatusResponse, {"status": "ok"})

    async def download(self, request):
        return web.Response(body=self.read_file(self.named(request), request.query["path"]))

    async def add_webhook(self, request):
        if self.refuses_webhooks:
            raise Refusal(403, "The plan has no webhooks")
        wanted = await request.json()
        models.IncomingWebhookAuthSeven.model_validate(wanted["auth"])
        self.webhooks[key := os.urandom(4).hex()] = wanted
        return reply(models.IncomingWebhook, self.describe_webhook(key))

    def describe_webhook(self, key):
        made = {
            "id": key,
            "created_at": "now",
            "status": "active",
            "receiver_url": f"{self.url}/receive/{key}",
        }
        return self.webhooks[key] | made | {"auth": {"auth_type": "bearer_static", "secret_redacted": True}}

    async def list_webhooks(self, request):
        return web.json_response([*map(self.describe_webhook, self.webhooks)])

    async def delete_webhook(self, request):
        del self.webhooks[request.match_info["id"]]
        return web.Response(status=204)

    async def receive(self, request):
        webhook = self.webhooks.get(request.match_info["id"])
        if not webhook or bearer(request) != webhook["auth"]["token"]["value"]:
            raise Refusal(401, "Unknown webhook or token")
        assert request.headers[webhook["idempotency"]["name"]]
        assert webhook["rules"] == [{"actions": [{"action_type": "pause_sandbox"}]}]
        self.box(webhook["target"]["sandbox_name"]).pause()
        return web.json_response({}, status=202)
