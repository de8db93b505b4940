"""E2B's control plane, and envd's process service behind its proxy."""

import asyncio
import base64
import json
import struct
import time
import uuid
from datetime import datetime, timezone
from urllib.parse import parse_qsl, unquote

from aiohttp import web
from e2b.api.client import models
from e2b.envd.process import process_pb

from tests.support.standins.http import HttpStandIn, drop_connection
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

ENVD = "/process.Process/"
STREAM_TYPE = "application/connect+json"
CONNECT_CODES = {401: "unauthenticated", 404: "not_found", 502: "unavailable"}


def frame(message, model=None):
    """One message of a Connect stream. Without a model, the one that ends it."""
    text = json.dumps(message)
    if model:
        model.from_json(text)
    return struct.pack(">BI", 0 if model else 2, len(text)) + text.encode()


async def frames(request, model):
    while True:
        try:
            _, size = struct.unpack(">BI", await request.content.readexactly(5))
        except asyncio.IncompleteReadError:
            return
        text = await request.content.readexactly(size)
        model.from_json(text)
        yield json.loads(text)


async def parse(request, model):
    parsed = model.from_dict(await request.json())
    assert not parsed.additional_properties
    return parsed


def moment(seconds):
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat()


class E2BStandIn(HttpStandIn):
    quota_refusal = Refusal(429, "you have reached the maximum number of concurrent E2B sandboxes (20)")
    plan_hours = 1
    plan_cpus = 8
    refused_inputs = 0
    """How many of the next stdin streams the proxy answers with 502."""
    reboots = True

    def __init__(self):
        super().__init__()
        self._by_key = {}
        self.templates = {}
        """By name: the size of its sandboxes, what it was built from, and the status of its build."""
        for name in ("code-interpreter-v1", "mine"):
            self.add_template(name, cpuCount=2, memoryMB=2048)

    def add_template(self, name, status="ready", **size):
        self.templates[name] = {"buildID": str(uuid.uuid4()), "status": status, "size": size}

    def hang_and_pause(self):
        """Pause every sandbox while its envd is silent, after which its memory can't be restored."""

        def hang(box):
            box.hung = True
            box.pause()

        self._on_each_box(hang)

    def environment(self):
        return {"E2B_API_URL": self.url, "E2B_SANDBOX_URL": self.url, "E2B_API_KEY": KEY}

    def routes(self):
        return [
            web.post("/v2/sandboxes", self.create),
            web.get("/v2/sandboxes", self.list),
            web.post("/v2/sandboxes/{id}/connect", self.connect),
            web.get("/sandboxes/{id}", self.get),
            web.post("/sandboxes/{id}/timeout", self.set_timeout),
            web.post("/sandboxes/{id}/pause", self.pause),
            web.delete("/sandboxes/{id}", self.kill),
            web.get("/v2/templates/{name}", self.get_template),
            web.post("/v3/templates", self.request_build),
            web.post("/v2/templates/{name}/builds/{build}", self.start_build),
            web.get("/templates/{name}/builds/{build}/status", self.build_status),
            web.post("/files", self.upload),
            web.get("/files", self.download),
            web.get("/health", self.health),
            web.post(ENVD + "Start", self.start),
            web.post(ENVD + "StreamInput", self.stream_input),
            web.post(ENVD + "CloseStdin", self.close_stdin),
        ]

    def authorize(self, request):
        if "sandboxes" in request.path or "templates" in request.path:
            self.admit(request.match_info.handler.__name__, request.headers.get("X-API-Key"))

    def error_body(self, refusal, request):
        code = CONNECT_CODES[refusal.status] if request.path.startswith(ENVD) else refusal.status
        return {"code": code, "message": refusal.message} | (
            {"error_code": refusal.code} if refusal.code else {}
        )

    def template(self, name):
        if name not in self.templates:
            raise Refusal(404, f"template '{name}' not found")
        return self.templates[name]

    async def get_template(self, request):
        template = self.template(name := request.match_info["name"])
        times = {"createdAt": moment(0), "updatedAt": moment(0)}
        body = {"templateID": name, "names": [name], "public": False, "isDefault": False, **times}
        body |= {"createdBy": None, "lastSpawnedAt": None, "spawnCount": 0, "buildCount": 1}
        body["buildStatus"] = template["status"]
        if template["status"] == "ready":
            body["defaultBuild"] = {
                "buildID": template["buildID"],
                "status": "ready",
                **times,
                **template["size"],
            }
        return web.json_response(models.TemplateV2.from_dict(body).to_dict())

    async def request_build(self, request):
        wanted = await parse(request, models.TemplateBuildRequestV3)
        if wanted.cpu_count > self.plan_cpus:
            raise Refusal(400, f"CPU count can't be higher than {self.plan_cpus}")
        self.add_template(wanted.name, "waiting", cpuCount=wanted.cpu_count, memoryMB=wanted.memory_mb)
        body = {"templateID": wanted.name, "buildID": self.templates[wanted.name]["buildID"], "public": False}
        return web.json_response(body | {"names": [wanted.name], "tags": [], "aliases": []}, status=202)

    async def start_build(self, request):
        wanted = await parse(request, models.TemplateBuildStartV2)
        template = self.template(request.match_info["name"])
        template["from"] = wanted.from_template or wanted.from_image
        template["status"] = "error" if template["from"] == UNKNOWN_IMAGE else "ready"
        return web.Response(status=202)

    async def build_status(self, request):
        template = self.template(name := request.match_info["name"])
        body = {"templateID": name, "buildID": template["buildID"], "status": template["status"]}
        reason = {"reason": {"message": "base template not found"}} if template["status"] == "error" else {}
        return web.json_response(body | reason | {"logs": [], "logEntries": []})

    def check_size(self, wanted):
        size = self.template(wanted.template_id)["size"]
        cpus, memory = wanted.cpu_count or size["cpuCount"], wanted.memory_mb or size["memoryMB"]
        if cpus != size["cpuCount"] or not size["memoryMB"] <= memory <= size.get(
            "maxMemoryMB", size["memoryMB"]
        ):
            raise Refusal(400, "the template does not allow that size")

    async def upload(self, request):
        path = request.query["path"]
        self.write_file(self.behind_proxy(request), path, (await request.post())["file"].file.read())
        return web.json_response([{"name": path.rpartition("/")[2], "path": path, "type": "file"}])

    async def download(self, request):
        return web.Response(body=self.read_file(self.behind_proxy(request), request.query["path"]))

    def describe(self, box, model):
        body = {
            "templateID": box.request.template_id,
            "sandboxID": box.id,
            "clientID": "standin",
            "envdVersion": "0.6.4",
            "envdAccessToken": f"token-{box.id}",
            "startedAt": moment(box.started),
            "endAt": moment(box.expires),
            "cpuCount": 2,
            "memoryMB": 2048,
            "diskSizeMB": 10240,
            "state": box.state,
            "metadata": box.tags,
            "pausedRetentionSeconds": box.request.paused_retention_seconds or None,
            "expiresAt": None,
        }
        parsed = model.from_dict(body)
        parsed.additional_properties = {}
        return parsed.to_dict()

    def check_timeout(self, seconds):
        if seconds > self.plan_hours * 3600:
            raise Refusal(400, f"Timeout cannot be greater than {self.plan_hours} hours")

    def keep_alive(self, box, seconds):
        box.expire_in(min(seconds, box.started + self.plan_hours * 3600 - time.time()))

    async def create(self, request):
        wanted = await parse(request, models.NewSandboxV2)
        self.check_timeout(wanted.timeout)
        self.check_size(wanted)
        key = request.headers.get("Idempotency-Key") or object()
        if key not in self._by_key:
            box = self._by_key[key] = self.new_box(wanted, wanted.metadata)
            box.pauses_on_expiry, box.hung = bool(wanted.auto_pause), False
            self.keep_alive(box, wanted.timeout)
        return self.created(request, self.describe(self._by_key[key], models.Sandbox), 201)

    async def list(self, request):
        tags = {unquote(k): unquote(v) for k, v in parse_qsl(unquote(request.query.get("metadata", "")))}
        boxes, cursor = self.page(self.live, tags, request.query.get("nextToken"))
        listed = [self.describe(box, models.ListedSandbox) for box in boxes]
        return web.json_response(listed, headers={"x-next-token": cursor} if cursor else {})

    def named(self, request, *states):
        return self.box(request.match_info["id"], *(states or ("running", "paused")))

    async def connect(self, request):
        wanted = await parse(request, models.ConnectSandboxV2)
        self.check_timeout(timeout := wanted.timeout)
        box = self.named(request)
        if box.hung:
            if wanted.memory is not False:
                raise Refusal(409, "envd was unresponsive", "sandbox_snapshot_guest_agent_unresponsive")
            if not self.reboots:
                raise Refusal(400, "filesystem-only resume is not enabled")
            box.hung = False
            box.machine.end_processes()
        paused = box.state == "paused"
        if paused:
            box.resume()
        if paused or time.time() + timeout > box.expires:
            self.keep_alive(box, timeout)
        return web.json_response(self.describe(box, models.Sandbox), status=201 if paused else 200)

    async def get(self, request):
        return web.json_response(self.describe(self.named(request), models.SandboxDetail))

    async def set_timeout(self, request):
        timeout = (await parse(request, models.SandboxTimeoutRequest)).timeout
        self.keep_alive(self.named(request, "running"), timeout)
        return web.Response(status=204)

    async def pause(self, request):
        box = self.named(request)
        if box.state == "paused":
            raise Refusal(409, "Sandbox is already paused")
        box.pause()
        return web.Response(status=204)

    async def kill(self, request):
        self.named(request).end()
        return web.Response(status=204)

    def behind_proxy(self, request):
        box = self.boxes.get(request.headers["E2b-Sandbox-Id"])
        if box is None or box.state != "running":
            raise Refusal(502, "The sandbox was not found")
        if request.path != "/health" and request.headers.get("X-Access-Token") != f"token-{box.id}":
            raise Refusal(401, "invalid access token")
        return box

    async def health(self, request):
        self.behind_proxy(request)
        return web.Response(status=204)

    async def start(self, request):
        box = self.behind_proxy(request)
        (wanted,) = [message async for message in frames(request, process_pb.StartRequest)]
        assert "Connect-Timeout-Ms" not in request.headers, "the stream would be cut"
        job = await box.start([wanted["process"]["cmd"], *wanted["process"]["args"]], keeps_log=False)
        await job.write(b"", close=not wanted.get("stdin"))

        def event(**fields):
            return frame({"event": fields}, process_pb.StartResponse)

        async def events():
            yield event(start={"pid": int(job.id)})
            async for channel, data in job.follow():
                yield event(data={channel: base64.b64encode(data).decode()})
            yield event(end={"exitCode": job.code, "exited": True, "status": f"exit status {job.code}"})
            yield frame({})

        return await self.stream(request, box, STREAM_TYPE, events())

    async def stream_input(self, request):
        box = self.behind_proxy(request)
        if self.refused_inputs:
            self.refused_inputs -= 1
            raise Refusal(502, "bad gateway")
        with box.stream(lambda: drop_connection(request)):
            async for message in frames(request, process_pb.StreamInputRequest):
                if "start" in message:
                    job = box.jobs[str(message["start"]["process"]["pid"])]
                elif "data" in message:
                    await job.write(base64.b64decode(message["data"]["input"]["stdin"]))
        return web.Response(
            body=frame({}, process_pb.StreamInputResponse) + frame({}), content_type=STREAM_TYPE
        )

    async def close_stdin(self, request):
        process_pb.CloseStdinRequest.from_json(await request.text())
        job = self.behind_proxy(request).jobs[str((await request.json())["process"]["pid"])]
        if job.code is not None:
            raise Refusal(404, f"process with pid {job.id} not found")
        await job.write(b"", close=True)
        return web.json_response({})
