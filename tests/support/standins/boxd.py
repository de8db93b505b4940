"""boxd's gRPC API. A VM's `expires` is when its idle timer hibernates it."""

import asyncio
import time

from boxd._generated import api_pb2

from tests.support.standins.rpc import GrpcStandIn
from tests.support.standins.service import KEY, UNKNOWN_IMAGE, Refusal


class BoxdStandIn(GrpcStandIn):
    services = (api_pb2.DESCRIPTOR.services_by_name["BoxdApi"],)
    quota_refusal = Refusal(429, "machine limit reached (20 of 20)")

    def environment(self):
        return {"BOXD_BASE_URL": self.url, "BOXD_API_KEY": KEY, "BOXD_REGION": ""}

    def authorize(self, method, metadata):
        self.admit(method.name, metadata.get("authorization", "").removeprefix("Bearer "))

    def describe(self, box):
        status = box.sleep if box.state == "paused" else box.boots_to
        timers = {"delete_at_ms": int(box.delete_at * 1000), "auto_hibernate_timeout_secs": box.idle_limit}
        return {"vm_id": box.id, "name": box.request.name, "status": status, "labels": box.tags} | timers

    def delete_after(self, box, seconds):
        if box.deleting:
            box.deleting.cancel()
        box.delete_at = seconds and time.time() + seconds
        box.deleting = seconds and asyncio.get_running_loop().call_later(seconds, box.end)

    def arm_idle_timer(self, box):
        if box.idle_limit and box.state == "running":
            box.expire_in(box.reached + box.idle_limit - time.time())

    def reach(self, box):
        box.reached = time.time()
        self.arm_idle_timer(box)

    async def CreateVm(self, wanted):
        if any(box.request.name == wanted.name for box in self.live):
            raise Refusal(409, f"name '{wanted.name}' is already taken")
        if wanted.image_ref == UNKNOWN_IMAGE:
            raise Refusal(404, f"image {wanted.image_ref} not found")
        if wanted.config.vcpu not in (0, 1, 2, 4, 8):
            raise Refusal(400, "no such size")
        box = self.new_box(wanted, wanted.labels)
        box.pauses_on_expiry, box.sleep, box.reached, box.idle_limit = True, "hibernated", time.time(), 0
        box.boots_to = "failed" if wanted.image_ref == "unbootable" else "running"
        box.public_port, box.bot_protection, box.egress, box.deleting = "auto", "off", [], None
        self.delete_after(box, wanted.delete_after_secs)
        return self.created({"vm_id": box.id, "name": wanted.name, "machine": self.describe(box)})

    async def GetVm(self, wanted):
        return self.describe(self.box(wanted.vm_id))

    async def FindElsewhere(self, wanted):
        return {}

    async def ListVms(self, wanted):
        labels = dict(selector.split("=", 1) for selector in wanted.label_selector)
        return {"vms": [self.describe(box) for box in self.live if labels.items() <= box.tags.items()]}

    async def DestroyVm(self, wanted):
        self.box(wanted.vm_id).end()

    async def SetDeleteAfter(self, wanted):
        box = self.box(wanted.vm_id)
        self.delete_after(box, wanted.delete_after_secs)
        return {"delete_at_ms": int(box.delete_at * 1000)}

    async def SetAutoHibernateTimeout(self, wanted):
        box = self.box(wanted.vm_id)
        box.idle_limit = wanted.timeout_secs
        self.arm_idle_timer(box)

    async def SetProxyPort(self, wanted):
        self.box(wanted.vm).public_port = wanted.port

    async def SetBotProtection(self, wanted):
        self.box(wanted.vm_id).bot_protection = wanted.mode

    async def SetVmEgressAllow(self, wanted):
        self.box(wanted.vm).egress = list(wanted.entries)
        return {"entries": wanted.entries}

    async def HibernateVm(self, wanted):
        box = self.box(wanted.vm_id)
        if box.state != "running":
            raise Refusal(412, "the machine is not running")
        box.pause()

    def wake(self, vm_id, sleep):
        box = self.box(vm_id)
        if (box.state, box.sleep) != ("paused", sleep):
            raise Refusal(412, f"the machine is not {sleep}")
        box.resume()
        self.reach(box)

    async def WakeVm(self, wanted):
        self.wake(wanted.vm_id, "hibernated")

    async def ResumeVm(self, wanted):
        self.wake(wanted.vm_id, "suspended")

    async def Exec(self, stream):
        wanted = await stream.recv_message()
        box = self.box(wanted.vm_id)
        if box.state != "running":
            raise Refusal(412, "the machine is not running")
        self.reach(box)
        job = await box.start(["sh", "-c", wanted.command], keeps_log=False)

        async def pass_input():
            try:
                async for chunk in stream:
                    await job.write(chunk.data)
            finally:
                await job.write(b"", close=True)

        async def pass_output():
            async for channel, data in job.follow():
                await stream.send_message(api_pb2.ExecChunk(data=data, is_stderr=channel == "stderr"))
            await stream.send_message(api_pb2.ExecChunk(exit_code=job.code))

        writing = asyncio.ensure_future(pass_input())
        try:
            await self.until_cut(box, pass_output())
        finally:
            writing.cancel()
            await job.write(b"", close=True)
