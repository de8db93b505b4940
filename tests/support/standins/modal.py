"""Modal's control plane, in the generation for GPUs (V1) and the other, and a task's command router.

A sandbox's `expires` is its fixed timeout. It also ends with its main process, which really runs.
"""

import asyncio
import base64
import json
import os
import shutil
import tempfile
import time

from modal_proto import api_pb2, task_command_router_pb2

from tests.support.standins.machines import FakeMachine
from tests.support.standins.rpc import GrpcStandIn
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal

Result = api_pb2.GenericResult
ROUTER = task_command_router_pb2.DESCRIPTOR.services_by_name["TaskCommandRouter"]
TOKEN_ID = "ak-standin"


def jwt():
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + 86400}).encode())
    return f"e30.{claims.decode().rstrip('=')}.signature"


def tags_of(message):
    return {tag.tag_name: tag.tag_value for tag in message.tags}


class ModalStandIn(GrpcStandIn):
    services = (api_pb2.DESCRIPTOR.services_by_name["ModalClient"], ROUTER)
    quota_refusal = Refusal(429, "Workspace reached its limit of 20 running containers")

    def __init__(self):
        super().__init__()
        self.images = {}
        self.volumes = {}
        """The folder of each, by its name."""
        self._jwt = jwt()

    def environment(self):
        login = {"MODAL_TOKEN_ID": TOKEN_ID, "MODAL_TOKEN_SECRET": KEY}
        return login | {"MODAL_SERVER_URL": self.url, "MODAL_CONFIG_PATH": str(self.folder / "modal.toml")}

    def authorize(self, method, metadata):
        if method.containing_service is not ROUTER:
            known = metadata.get("x-modal-token-id") == TOKEN_ID
            self.admit(method.name, known and metadata.get("x-modal-token-secret"))
        elif metadata.get("authorization") != f"Bearer {self._jwt}":
            raise Refusal(401, "invalid token")

    async def AppGetOrCreate(self, wanted):
        return {"app_id": "ap-standin"}

    async def EnvironmentGetOrCreate(self, wanted):
        return {"environment_id": "en-main", "metadata": {"settings": {"image_builder_version": "2025.06"}}}

    async def AuthTokenGet(self, wanted):
        return {"token": self._jwt}

    async def ImageGetOrCreate(self, wanted):
        steps = [step for base in wanted.image.base_images for step in self.images[base.image_id]]
        steps += [step for step in wanted.image.dockerfile_commands if step != "FROM base"]
        image_id = f"im-{len(self.images)}"
        self.images[image_id] = steps
        result = {"status": Result.GENERIC_STATUS_SUCCESS}
        if f"FROM {UNKNOWN_IMAGE}" in steps:
            result = {"status": Result.GENERIC_STATUS_FAILURE, "exception": "manifest unknown"}
        return {"image_id": image_id, "result": result}

    async def VolumeGetOrCreate(self, wanted):
        name = wanted.deployment_name
        if name not in self.volumes:
            if wanted.object_creation_type != api_pb2.OBJECT_CREATION_TYPE_CREATE_IF_MISSING:
                raise Refusal(404, f"Volume '{name}' not found")
            self.volumes[name] = tempfile.mkdtemp(dir=self.folder)
        return {"volume_id": f"vo-{name}", "metadata": {"name": name}}

    async def VolumeList(self, wanted):
        items = [
            {"label": name, "volume_id": f"vo-{name}", "metadata": {"name": name}} for name in self.volumes
        ]
        return {"items": items}

    async def VolumeDelete(self, wanted):
        shutil.rmtree(self.volumes.pop(wanted.volume_id.removeprefix("vo-")))

    async def start_box(self, wanted, sandbox_id):
        definition = wanted.definition
        if not 10 <= definition.timeout_secs <= 86400:
            raise Refusal(400, "Sandbox timeout must be between 10s and 86400s")
        if any(box.request.name == definition.name for box in self.live):
            raise Refusal(409, f"Sandbox with name {definition.name} already exists")
        box = self.new_box(definition, tags_of(wanted), sandbox_id)
        for mount in definition.volume_mounts:
            # Every real machine has its home at the same path.
            box.machine = FakeMachine(self.folder / definition.name)
            box.mount(self.volumes[mount.volume_id.removeprefix("vo-")], mount.mount_path)
        box.expire_in(definition.timeout_secs)
        box.execs, box.exit_code = {}, None
        main = await box.start(definition.entrypoint_args, keeps_log=True)

        def ended(_):
            if box.exists:
                box.exit_code = main.code
                box.end("ended")

        box.ending = asyncio.ensure_future(main.wait())
        box.ending.add_done_callback(ended)
        return self.created({"sandbox_id": box.id})

    async def SandboxCreate(self, wanted):
        return await self.start_box(wanted, f"sb-{os.urandom(11).hex()}")

    async def SandboxCreateV2(self, wanted):
        assert not wanted.definition.resources.gpu_config.count
        return await self.start_box(wanted, f"sb-{os.urandom(13).hex()}")

    def named(self, wanted):
        """Modal remembers sandboxes that have ended."""
        return self.box(wanted.sandbox_id, "running", "ended", "deleted")

    def result(self, box):
        if box.exists:
            return None
        if box.exit_code is not None:
            return {"status": Result.GENERIC_STATUS_SUCCESS, "exitcode": box.exit_code}
        timed_out = box.state == "ended"
        return {"status": Result.GENERIC_STATUS_TIMEOUT if timed_out else Result.GENERIC_STATUS_TERMINATED}

    async def SandboxWait(self, wanted):
        return {"result": self.result(self.named(wanted))}

    async def SandboxGetTaskId(self, wanted):
        box = self.named(wanted)
        return {"task_id": box.id, "task_result": self.result(box)}

    async def SandboxTagsGet(self, wanted):
        tags = self.named(wanted).tags
        return {"tags": [{"tag_name": name, "tag_value": value} for name, value in tags.items()]}

    async def SandboxTerminate(self, wanted):
        if (box := self.named(wanted)).exists:
            box.end()

    async def TaskGetCommandRouterAccess(self, wanted):
        return {"url": self.url, "jwt": self._jwt}

    SandboxWaitV2 = SandboxWait
    SandboxGetTaskIdV2 = SandboxGetTaskId
    SandboxTagsGetV2 = SandboxTagsGet
    SandboxTerminateV2 = SandboxTerminate
    SandboxGetCommandRouterAccess = TaskGetCommandRouterAccess

    async def SandboxListPage(self, wanted):
        boxes, token = self.page(self.live, tags_of(wanted), wanted.page_token)
        return {"sandboxes": [{"sandbox": {"id": box.id}} for box in boxes], "next_page_token": token}

    async def TaskExecStart(self, wanted):
        box = self.box(wanted.task_id, "running")
        if wanted.exec_id not in box.execs:
            box.execs[wanted.exec_id] = await box.start(wanted.command_args, keeps_log=True)

    def job(self, wanted):
        return self.box(wanted.task_id, "running").execs[wanted.exec_id]

    async def TaskExecStdinWrite(self, wanted):
        await self.job(wanted).write(wanted.data, offset=wanted.offset, close=wanted.eof)

    async def TaskExecWait(self, wanted):
        return {"code": await self.job(wanted).wait()}

    async def TaskExecStdioRead(self, stream):
        wanted = await stream.recv_message()
        job = self.job(wanted)
        is_stdout = wanted.file_descriptor == task_command_router_pb2.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDOUT

        async def pass_output():
            skip = wanted.offset
            async for channel, data in job.follow():
                if (channel == "stdout") == is_stdout:
                    if new := data[skip:]:
                        await stream.send_message(task_command_router_pb2.TaskExecStdioReadResponse(data=new))
                    skip = max(0, skip - len(data))

        await self.until_cut(self.box(wanted.task_id), pass_output())
