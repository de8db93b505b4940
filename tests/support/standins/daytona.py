"""Daytona's v2 API and a sandbox's toolbox."""

import base64
import importlib
import json
import re
import time

from aiohttp import web

from tests.support.standins.http import HttpStandIn, bearer
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

THEN, FAR_AHEAD = "2020-01-01T00:00:00Z", "2100-01-01T00:00:00Z"
CODES = {401: "UNAUTHORIZED", 404: "NOT_FOUND", 409: "CONFLICT", 429: "RATE_LIMITED"}


def checked(model, body, **newer):
    """The body, which fits the SDK's model (as in `api.Sandbox`) and has no field that it lacks.

    `newer` are further fields, which the oldest supported SDK does not know.
    """
    part, name = model.split(".")
    module = re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower()
    kind = getattr(importlib.import_module(f"daytona.v2._gen.{part}.models.{module}"), name)
    kind.from_dict(body | newer)
    assert body.keys() <= {field.alias or key for key, field in kind.model_fields.items()}, body
    return body | newer


def reply(model, body):
    return web.json_response(checked(model, body))


class DaytonaStandIn(HttpStandIn):
    quota_refusal = Refusal(429, "max_concurrent_sandboxes reached (20 of 20)", "LIMIT_EXCEEDED")
    search_lag = 0
    """Seconds until a search shows a new sandbox. It goes on showing deleted ones."""
    evicts_output = False
    start_fails = None
    """When a new sandbox is first seen as `failed`: in the `reply` to its creation, or `later`."""
    memory_max_mib = 4096

    def __init__(self):
        super().__init__()
        self.images = {}
        self._by_key = {}

    def environment(self):
        # The SDK ignores DAYTONA_API_URL.
        return {"DAYTONA_V2_API_URL": self.url, "DAYTONA_SANDBOX_EVENTS": "0", "DAYTONA_API_KEY": KEY}

    def routes(self):
        process = "/toolbox/{id}/processes"
        return [
            web.post("/images", self.pull_image),
            web.get("/images/{image}", self.get_image),
            web.delete("/images/{image}", self.delete_image),
            web.post("/sandboxes", self.create),
            web.get("/sandboxes/search", self.search),
            web.get("/sandboxes/batch-wait", self.batch_wait),
            web.get("/sandboxes/{id}", self.get),
            web.delete("/sandboxes/{id}", self.destroy),
            web.patch("/sandboxes/{id}/lifecycle-policy", self.set_lifecycle),
            web.post("/sandboxes/{id}/access-token", self.access_token),
            web.post("/sandboxes/{id}/pause", self.pause),
            web.post("/sandboxes/{id}/resume", self.resume),
            web.post("/toolbox/{id}/files/upload", self.upload),
            web.get("/toolbox/{id}/files/download", self.download),
            web.post(process, self.start),
            web.post(process + "/{job}/stdin", self.write),
            web.get(process + "/{job}/logs", self.logs),
        ]

    def authorize(self, request):
        if not request.path.startswith("/toolbox"):
            self.admit(request.match_info.handler.__name__, bearer(request))
        elif bearer(request) != f"token-{request.match_info['id']}":
            raise Refusal(401, "invalid sandbox token")

    def error_body(self, refusal, request):
        code = refusal.code or CODES.get(refusal.status, "INTERNAL_SERVER_ERROR")
        source = "DAYTONA_PROXY" if code == "SANDBOX_NOT_RUNNING" else "DAYTONA_API"
        body = {"code": code, "message": refusal.message, "source": source}
        if code == "RATE_LIMITED" and self.seconds_between_creates:
            body["retry_after_seconds"] = self.seconds_between_creates
        return checked("api.ErrorBody", body)

    async def pull_image(self, request):
        wanted = checked("api.CreateImageRequest", await request.json())
        if wanted["name"] in self.images:
            raise Refusal(409, "the image name is taken", "IMAGE_NAME_TAKEN")
        image = {"id": f"img_{self.calls['pull_image']}", "name": wanted["name"], "source": wanted["source"]}
        self.images[wanted["name"]] = image | {"status": "building"}
        return web.json_response({"id": image["id"], "status": "pending"}, status=202)

    def image(self, reference):
        for image in self.images.values():
            if reference in (image["id"], image["name"]):
                return image
        raise Refusal(404, f"image {reference} not found", "IMAGE_NOT_FOUND")

    async def get_image(self, request):
        image = self.image(request.match_info["image"])
        if request.query.get("wait") == "ready":
            image["status"] = "ready"
            if UNKNOWN_IMAGE in image["source"]["ref"]:
                image |= {"status": "failed", "error": "manifest unknown"}
        flags = dict.fromkeys(["anonymous", "default", "deprecated", "format_outdated", "platform"], False)
        place = {"class": "linux", "origin": "registry", "region_id": "eu", "region_ids": ["eu"]}
        history = {"created_at": THEN, "updated_at": THEN, "format_version": 1, "retention": "permanent"}
        return reply("api.Image", image | flags | place | history)

    async def delete_image(self, request):
        del self.images[self.image(request.match_info["image"])["name"]]
        return web.Response(status=204)

    def outline(self, box):
        return {"id": box.id, "name": box.id, "status": box.state, "toolbox_proxy_url": f"{self.url}/toolbox"}

    def describe(self, box):
        size = {"cpu": 1, "cores_max": 1, "memory_mib": 2048, "disk_mib": 10240}
        size["memory_max_mib"] = self.memory_max_mib
        place = {"class": "linux", "region_id": "eu", "port_map": []}
        own = {"labels": box.tags, "persistent": box.request.get("persistent", False)}
        status = "deleted" if not box.exists else "failed" if self.start_fails else box.state
        return checked("api.Sandbox", self.outline(box) | size | place | own | {"status": status})

    def apply(self, box, policy):
        box.policy |= policy
        box.pauses_on_expiry = box.policy.get("on_timeout") == "pause"
        if box.state == "running":
            box.expire_in(box.policy["timeout_seconds"])

    def let_idle_time_pass(self):
        """A process that the API started counts as activity for as long as it runs."""

        def act(box):
            if box.state == "running" and all(job.code is not None for job in box.jobs.values()):
                {"pause": box.pause, "delete": box.end}[box.policy["on_idle_timeout"]]()

        self._on_each_box(act)

    async def create(self, request):
        wanted = checked("api.CreateSandboxRequest", await request.json())
        if self.image(wanted["image"])["status"] != "ready":
            raise Refusal(409, "the image is not ready", "IMAGE_NOT_READY")
        key = request.headers.get("Idempotency-Key") or wanted["idempotency_key"]
        box = self._by_key.get(key)
        if box is None or not box.exists:
            box = self._by_key[key] = self.new_box(wanted, wanted.get("labels", {}))
            box.policy, box.searchable = {"timeout_seconds": 300}, time.time() + self.search_lag
            self.apply(box, wanted.get("lifecycle_policy", {}))
        elif box.request != wanted:
            raise Refusal(409, "the key was used with another request", "IDEMPOTENCY_KEY_REUSED")
        started = {"status": "running" if wanted.get("wait_seconds") else "booting", "wait_cap_seconds": 60}
        if self.start_fails == "reply":
            started["status"] = "failed"
        operation = checked("api.SandboxCreateOperation", self.outline(box) | started, region_id="eu")
        return self.created(request, operation, 201)

    async def search(self, request):
        indexed = [box for box in self.boxes.values() if box.searchable <= time.time()]
        boxes, cursor = self.page(indexed, json.loads(request.query["labels"]), request.query.get("cursor"))
        stale = [self.describe(box) | {"status": "running", "cursor": box.id} for box in boxes]
        page = {"sandboxes": stale, "total": len(stale), "total_relation": "eq", "next_cursor": cursor}
        return reply("api.SandboxSearchPage", page)

    async def batch_wait(self, request):
        ids = ",".join(request.query.getall("ids")).split(",")
        return reply("api.SandboxList", {"sandboxes": [self.describe(self.boxes[each]) for each in ids]})

    def named(self, request):
        return self.box(request.match_info["id"], "running", "paused")

    async def get(self, request):
        return web.json_response(self.describe(self.named(request)))

    def acknowledge(self, box):
        return web.json_response({"id": box.id, "status": box.state}, status=202)

    async def destroy(self, request):
        box = self.named(request)
        box.end()
        return self.acknowledge(box)

    async def set_lifecycle(self, request):
        box = self.named(request)
        self.apply(box, checked("api.UpdateSandboxLifecyclePolicyRequest", await request.json()))
        policy = box.policy | {"wake_on_request": False}
        return reply("api.SandboxLifecyclePolicy", {"id": box.id, "lifecycle_policy": policy})

    async def access_token(self, request):
        token = {"access_token": f"token-{self.named(request).id}", "token_type": "Bearer"}
        return reply("api.SandboxAccessToken", token | {"expires_at": FAR_AHEAD, "operations": ["toolbox"]})

    async def pause(self, request):
        box = self.named(request)
        if box.state != "running" or not box.request.get("persistent"):
            raise Refusal(409, "the sandbox can't be paused")
        box.pause()
        return self.acknowledge(box)

    async def resume(self, request):
        box = self.named(request)
        box.resume()
        self.apply(box, {})
        return self.acknowledge(box)

    def behind_proxy(self, request):
        box = self.named(request)
        if box.state != "running":
            raise Refusal(409, "the sandbox is not running", "SANDBOX_NOT_RUNNING")
        return box

    async def upload(self, request):
        path, data = request.query["path"], (await request.post())["file"].file.read()
        self.write_file(self.behind_proxy(request), path, data)
        return web.json_response({"bytes": len(data), "path": path})

    async def download(self, request):
        return web.Response(body=self.read_file(self.behind_proxy(request), request.query["path"]))

    def record(self, job):
        record = {"id": job.id, "createdAt": THEN, "cwd": "/", "keepLogs": "on_exit_ttl", "kind": "exec"}
        ending = {} if job.code is None else {"state": "terminal", "reason": "exited", "exitCode": job.code}
        return record | {"stdin": "open", "truncatedHead": False, "state": "running"} | ending

    async def start(self, request):
        wanted = checked("toolbox.CreateProcessRequest", await request.json())
        job = await self.behind_proxy(request).start(wanted["argv"], keeps_log=True)
        await job.write(b"", close=wanted.get("stdin") != "open")
        return reply("toolbox.ProcessDto", self.record(job))

    async def write(self, request):
        wanted = checked("toolbox.StdinRequest", await request.json())
        job = self.behind_proxy(request).jobs[request.match_info["job"]]
        if job.code is not None:
            raise Refusal(409, "the process has ended")
        data = (
            base64.b64decode(wanted["data"])
            if wanted.get("encoding") == "base64"
            else wanted["data"].encode()
        )
        await job.write(data, close=wanted["eof"])
        return web.Response(status=204)

    async def logs(self, request):
        box = self.behind_proxy(request)
        job = box.jobs[request.match_info["job"]]
        binary = request.query["encoding"] == "base64"

        def event(name, model, fields):
            body = checked(f"toolbox.{model}", fields | {"cursor": str(time.monotonic_ns())})
            return f"event: {name}\ndata: {json.dumps(body)}\n\n".encode()

        async def events():
            async for channel, data in job.follow():
                if self.evicts_output:
                    self.evicts_output = False
                    yield event(
                        "warning",
                        "ProcessWarningEventDto",
                        {"message": "evicted", "firstAvailableCursor": "1"},
                    )
                    continue
                text = base64.b64encode(data).decode() if binary else data.decode(errors="replace")
                yield event("log", "LogFrameDto", {"channel": channel, "data": text, "timestamp": 0})
            yield event("state", "ProcessStateEventDto", self.record(job))
            yield event("eof", "ProcessEofEventDto", {})

        return await self.stream(request, box, "text/event-stream", events())
