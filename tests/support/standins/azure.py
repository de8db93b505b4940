"""Microsoft Entra's token endpoint, with either Azure service. The SDKs insist on TLS."""

import asyncio
import contextlib
import os
import ssl
import tempfile

import aiohttp.connector
from aiohttp import web

from tests.support.standins.commands import Terminal, start_once, text_of
from tests.support.standins.http import HttpStandIn, bearer, drop_connection
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

TOKEN = "standin-access-token"
STORAGE_KEY = "standin-storage-key"
GROUP = "/subscriptions/0000-1111/resourceGroups/{group}"


class AzureStandIn(HttpStandIn):
    scheme = "https"
    quota_refusal = Refusal(409, "The quota of 20 cores is used up", "QuotaReached")
    fails_to_start = False

    @contextlib.contextmanager
    def running(self, monkeypatch):
        with super().running(monkeypatch):
            # aiohttp has read SSL_CERT_FILE already in this process.
            trusting = ssl.create_default_context(cadata=self.authority.certificate)
            monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", trusting)
            yield self

    def environment(self):
        return {
            **dict.fromkeys(("AZURE_AUTHORITY_HOST", "FABRIC_AZURE_API_URL"), self.url),
            **{
                "AZURE_TENANT_ID": "standin-tenant",
                "AZURE_CLIENT_ID": "standin-client",
                "AZURE_CLIENT_SECRET": KEY,
            },
            **{
                "AZURE_SUBSCRIPTION_ID": "0000-1111",
                "AZURE_RESOURCE_GROUP": "lab",
                "AZURE_REGION": "westus2",
            },
            "AZURE_SANDBOX_GROUP": "notebooks",
        }

    def routes(self):
        return [web.post("/standin-tenant/oauth2/v2.0/token", self.log_in)]

    def authorize(self, request):
        if "group" in request.match_info:
            self.admit(request.match_info.handler.__name__, KEY if bearer(request) == TOKEN else "")
            assert request.query["api-version"]
            if request.match_info["group"] != "lab":
                raise Refusal(404, "The resource group could not be found", "ResourceGroupNotFound")

    def error_body(self, refusal, request):
        return {"error": {"code": refusal.code or "Failed", "message": refusal.message}}

    async def log_in(self, request):
        if (secret := (await request.post())["client_secret"]) != KEY:
            refusal = {"error": "invalid_client", "error_description": f"Invalid client secret {secret}"}
            return web.json_response(refusal, status=401)
        return web.json_response({"access_token": TOKEN, "token_type": "Bearer", "expires_in": 3600})

    def named(self, request):
        return self.box(request.match_info["id"])

    def listing(self, request, tags):
        boxes = [box for box in self.boxes.values() if box.state != "deleted"]
        boxes, cursor = self.page(boxes, tags, request.query.get("cursor"))
        following = cursor and str(request.url.update_query(cursor=cursor))
        return web.json_response({"value": [*map(self.summary, boxes)], "nextLink": following})

    async def get(self, request):
        return web.json_response(self.describe(self.named(request)))

    async def destroy(self, request):
        self.named(request).end()
        return web.Response(status=204)


class ContainerAppsStandIn(AzureStandIn):
    def routes(self):
        sandboxes = f"{GROUP}/sandboxGroups/notebooks/sandboxes"
        return [
            *super().routes(),
            web.put(sandboxes, self.create),
            web.get(sandboxes, self.list),
            web.get(sandboxes + "/{id}", self.get),
            web.delete(sandboxes + "/{id}", self.destroy),
            web.post(sandboxes + "/{id}/{verb:stop|resume}", self.change),
            web.post(sandboxes + "/{id}/lifecycle", self.set_lifecycle),
            web.post(sandboxes + "/{id}/executeShellCommand", self.run),
            web.put(sandboxes + "/{id}/files", self.upload),
            web.get(sandboxes + "/{id}/files", self.download),
        ]

    def describe(self, box):
        state = "Failed" if self.fails_to_start else {"running": "Running", "paused": "Suspended"}[box.state]
        return {"id": box.id, "labels": box.tags, "state": state}

    summary = describe

    async def create(self, request):
        wanted = await request.json()
        if wanted["sourcesRef"]["diskImage"]["name"] == UNKNOWN_IMAGE:
            raise Refusal(404, "Public disk image not found")
        box = self.new_box(wanted, wanted["labels"])
        box.pauses_on_expiry = True
        box.expire_in(wanted["lifecycle"]["autoSuspendPolicy"]["interval"])
        return self.created(request, self.describe(box) | {"state": "Creating"}, 201)

    async def list(self, request):
        return self.listing(request, dict(pair.split("=") for pair in request.query["labels"].split(",")))

    async def change(self, request):
        box = self.named(request)
        (box.pause if request.match_info["verb"] == "stop" else box.resume)()
        return web.Response(status=204)

    async def set_lifecycle(self, request):
        policy = await request.json()
        self.named(request).is_deleted_in_time = policy["autoDeletePolicy"]["enabled"]
        self.named(request).expire_in(policy["autoSuspendPolicy"]["interval"])
        return web.json_response(policy)

    async def run(self, request):
        box = self.named(request)
        job = await start_once(box, ["sh", "-c", (await request.json())["command"]])
        with box.stream(lambda: drop_connection(request)):
            code = await job.wait()
        return web.json_response(
            {"exitCode": code, **{name: text_of(job, name) for name in ("stdout", "stderr")}}
        )

    async def upload(self, request):
        self.write_file(self.named(request), request.query["path"], await request.read())
        return web.Response(status=204)

    async def download(self, request):
        return web.Response(body=self.read_file(self.named(request), request.query["path"]))


class ContainerInstancesStandIn(AzureStandIn):
    refuses_storage = refuses_volumes = fails_to_mount = False

    def __init__(self):
        super().__init__()
        self.accounts, self.shares = set(), {}

    def routes(self):
        account = f"{GROUP}/providers/Microsoft.Storage/storageAccounts/{{account:[a-z0-9]{{3,24}}}}"
        groups = f"{GROUP}/providers/Microsoft.ContainerInstance/containerGroups"
        return [
            *super().routes(),
            web.get(groups, self.list),
            web.put(groups + "/{id}", self.create),
            web.get(groups + "/{id}", self.get),
            web.delete(groups + "/{id}", self.destroy),
            web.post(groups + "/{id}/containers/sandbox/exec", self.grant),
            web.get("/exec/{id}", self.terminal),
            web.post(groups + "/{id}/start", self.start_again),
            web.get(account, self.get_account),
            web.put(account, self.add_account),
            web.post(account + "/listKeys", self.list_keys),
            web.put(account + "/fileServices/default/shares/{share}", self.add_share),
            web.delete(account + "/fileServices/default/shares/{share}", self.delete_share),
        ]

    def summary(self, box):
        has_failed = self.fails_to_start or (self.fails_to_mount and box.wrapper)
        properties = {"provisioningState": "Failed" if has_failed else "Succeeded"}
        return {"name": box.id, "tags": box.tags, "properties": box.request["properties"] | properties}

    def describe(self, box):
        group = self.summary(box)
        group["properties"]["instanceView"] = {"state": "Running" if box.exists else "Succeeded"}
        return group

    async def create(self, request):
        wanted = await request.json()
        (container,) = (each["properties"] for each in wanted["properties"]["containers"])
        assert wanted["properties"]["restartPolicy"] == "Never"
        if container["image"] == UNKNOWN_IMAGE:
            raise Refusal(400, "The image is not accessible", "InaccessibleImage")
        if self.refuses_volumes and "volumes" in wanted["properties"]:
            raise Refusal(400, "The storage account can't be accessed", "CannotAccessStorageAccount")
        if not (box := self.boxes.get(request.match_info["id"])) or box.state == "deleted":
            box = self.new_box(wanted, wanted["tags"], request.match_info["id"])
            box.passwords = set()
            for volume in wanted["properties"].get("volumes", ()):
                share, (mount,) = volume["azureFile"], container["volumeMounts"]
                assert share["storageAccountName"] in self.accounts and mount["name"] == volume["name"]
                assert share["storageAccountKey"] == STORAGE_KEY
                box.mount(self.shares[share["shareName"]], mount["mountPath"])
            await self.run_container(box)
        return self.created(request, self.summary(box), 201)

    async def run_container(self, box):
        box.state = "running"
        box.machine.home.mkdir(exist_ok=True)
        main = await start_once(box, box.request["properties"]["containers"][0]["properties"]["command"])
        asyncio.ensure_future(main.wait()).add_done_callback(lambda _: box.exists and box.end("ended"))

    async def start_again(self, request):
        await self.run_container(self.box(request.match_info["id"], "ended"))
        return web.Response(status=204)

    async def get_account(self, request):
        if request.match_info["account"] not in self.accounts:
            raise Refusal(404, "The storage account was not found", "ResourceNotFound")
        return web.json_response({"properties": {"provisioningState": "Succeeded"}})

    async def add_account(self, request):
        if self.refuses_storage:
            raise Refusal(403, "The client may not write storageAccounts", "AuthorizationFailed")
        assert (await request.json()).keys() == {"location", "kind", "sku"}
        self.accounts.add(request.match_info["account"])
        return web.Response(status=202)

    async def list_keys(self, request):
        return web.json_response({"keys": [{"keyName": "key1", "value": STORAGE_KEY}]})

    async def add_share(self, request):
        self.shares[request.match_info["share"]] = tempfile.mkdtemp(dir=self.folder)
        return web.json_response({}, status=201)

    async def delete_share(self, request):
        if self.refuses_storage and self.shares:
            raise Refusal(403, "The client may not delete shares", "AuthorizationFailed")
        return web.Response(status=200 if self.shares.pop(request.match_info["share"], None) else 204)

    async def list(self, request):
        return self.listing(request, {})

    async def grant(self, request):
        assert (await request.json())["command"] == "/bin/sh", "a command takes no arguments"
        box = self.box(request.match_info["id"], "running")
        box.passwords.add(password := os.urandom(8).hex())
        return web.json_response(
            {"webSocketUri": f"wss://{request.host}/exec/{box.id}", "password": password}
        )

    async def terminal(self, request):
        box = self.named(request)
        await (socket := web.WebSocketResponse()).prepare(request)
        box.passwords.remove(await socket.receive_str())
        terminal = await Terminal.start(box, "/bin/sh")
        try:
            return await terminal.serve(request, box, socket, binary=False)
        finally:
            terminal.hang_up()
