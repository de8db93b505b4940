"""Vercel's Sandbox API. Each sandbox has one session, which bears its name."""

import base64
import codecs
import io
import json
import tarfile
import time

from aiohttp import web
from vercel.sandbox._internal import api_client as models

from tests.support.standins.http import HttpStandIn, bearer
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

PROJECT = "prj_standin"
CODES = {401: "forbidden", 404: "not_found", 409: "conflict", 410: "sandbox_stopped", 429: "rate_limited"}


async def parse(request, model):
    body = await request.json()
    fields = {field.serialization_alias or name: field for name, field in model.model_fields.items()}
    assert {name for name, field in fields.items() if field.is_required()} <= body.keys() <= fields.keys()
    return body


def checked(model, body):
    model.model_validate(body)
    return body


def reply(model, body):
    return web.json_response(checked(model, body))


class VercelStandIn(HttpStandIn):
    quota_refusal = Refusal(429, "Concurrent sandbox limit of 20 reached")
    plan_seconds = 45 * 60

    def environment(self):
        login = {"VERCEL_TOKEN": KEY, "VERCEL_TEAM_ID": "team_standin", "VERCEL_PROJECT_ID": PROJECT}
        return login | {"FABRIC_VERCEL_API_URL": self.url}

    def routes(self):
        session = "/v2/sandboxes/sessions/{id}"
        return [
            web.post("/v3/sandboxes", self.create),
            web.get("/v2/sandboxes", self.list),
            web.get("/v2/sandboxes/{id}", self.get),
            web.delete("/v2/sandboxes/{id}", self.destroy),
            web.post(session + "/extend-timeout", self.extend),
            web.post(session + "/fs/write", self.upload),
            web.post(session + "/fs/read", self.download),
            web.post(session + "/cmd", self.start),
            web.get(session + "/cmd/{job}", self.wait),
            web.post(session + "/cmd/{job}/stdin", self.write),
            web.get(session + "/cmd/{job}/logs", self.logs),
        ]

    def authorize(self, request):
        self.admit(request.match_info.handler.__name__, bearer(request))

    def error_body(self, refusal, request):
        return {"error": {"code": refusal.code or CODES.get(refusal.status), "message": refusal.message}}

    def describe(self, box):
        common = {"status": "running" if box.exists else "stopped", "timeout": box.timeout_ms}
        return {
            "sandbox": common | {"name": box.id, "currentSessionId": box.id, "tags": box.tags},
            "session": common | {"id": box.id, "startedAt": int(box.started * 1000)},
        }

    def check_timeout(self, milliseconds):
        if milliseconds > self.plan_seconds * 1000:
            raise Refusal(400, "would exceed maximum execution timeout", "sandbox_timeout_invalid")

    def set_timeout(self, box, milliseconds):
        box.timeout_ms = milliseconds
        box.expire_in(box.started + milliseconds / 1000 - time.time())

    async def create(self, request):
        wanted = await parse(request, models._CreateSandboxRequest)
        self.check_timeout(wanted["timeout"])
        if wanted["projectId"] != PROJECT:
            raise Refusal(404, "Project not found")
        if wanted.get("image") == UNKNOWN_IMAGE:
            raise Refusal(404, "Image not found")
        if wanted["name"] in self.boxes:
            raise Refusal(409, "A sandbox with this name already exists")
        box = self.new_box(wanted, wanted["tags"], wanted["name"])
        box.keeps_disk = wanted["persistent"]
        self.set_timeout(box, wanted["timeout"])
        return self.created(request, checked(models._SandboxResponse, self.describe(box)), 200)

    async def list(self, request):
        (tag,) = request.query.getall("tags")
        known = [box for box in self.boxes.values() if box.state != "deleted"]
        boxes, cursor = self.page(known, dict([tag.split(":", 1)]), request.query.get("cursor"))
        listed = [self.describe(box)["sandbox"] for box in boxes]
        page = {"sandboxes": listed, "pagination": {"count": len(listed), "next": cursor}}
        return reply(models._SandboxesResponse, page)

    async def get(self, request):
        box = self.box(request.match_info["id"])
        if request.query["resume"] != "false":
            assert box.keeps_disk, "a stopped sandbox would boot again, empty"
            if not box.exists:
                box.resume()
                self.set_timeout(box, box.request["timeout"])
        return reply(models._SandboxResponse, self.describe(box))

    async def destroy(self, request):
        box = self.box(request.match_info["id"])
        assert not box.keeps_disk or request.query["deleteOrphanSnapshots"] == "true"
        box.end()
        return reply(models._SandboxResponse, self.describe(box))

    def session(self, request):
        box = self.box(request.match_info["id"])
        if not box.exists:
            raise Refusal(410, "Sandbox has stopped execution")
        return box

    async def extend(self, request):
        box = self.session(request)
        total = box.timeout_ms + (await parse(request, models._ExtendTimeoutRequest))["duration"]
        self.check_timeout(total)
        self.set_timeout(box, total)
        return reply(models._RuntimeSessionResponse, {"session": self.describe(box)["session"]})

    async def upload(self, request):
        with tarfile.open(fileobj=io.BytesIO(await request.read()), mode="r:gz") as archive:
            for member in archive:
                path = request.headers["x-cwd"] + member.name
                self.write_file(self.session(request), path, archive.extractfile(member).read())
        return web.json_response({})

    async def download(self, request):
        wanted = await parse(request, models._FilesystemPathRequest)
        data = self.read_file(self.session(request), wanted["path"])
        return web.Response(body=data, content_type="application/octet-stream")

    def command(self, request, job):
        place = {"cwd": "/vercel/sandbox", "sessionId": request.match_info["id"], "startedAt": 0}
        return {"command": {"id": job.id, "name": "sh", "args": [], "exitCode": job.code} | place}

    async def start(self, request):
        wanted = await parse(request, models._RunCommandRequest)
        job = await self.session(request).start([wanted["command"], *wanted["args"]], keeps_log=True)
        await job.write(b"", close=not wanted.get("attachStdin"))
        return reply(models._CommandResponse, self.command(request, job))

    def job(self, request):
        return self.session(request).jobs[request.match_info["job"]]

    async def wait(self, request):
        job = self.job(request)
        await job.wait()
        return reply(models._CommandResponse, self.command(request, job))

    async def write(self, request):
        if request.content_length > 10**6:
            raise Refusal(413, "Request body is too large")
        wanted, job = await request.json(), self.job(request)
        if job.code is not None:
            raise Refusal(400, "The command is not reading stdin", "command_stdin_unavailable")
        data = base64.b64decode(wanted.get("data", ""))
        await job.write(data, offset=wanted.get("offset"), close=wanted.get("close", False))
        return reply(models._CommandStdinResponse, {"bytesWritten": job.written})

    async def logs(self, request):
        job = self.job(request)
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}

        async def records():
            async for channel, data in job.follow():
                yield json.dumps({"stream": channel, "data": decoders[channel].decode(data)}).encode() + b"\n"

        return await self.stream(request, self.session(request), "application/x-ndjson", records())
