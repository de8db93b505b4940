"""The comms that frontends hold open. A widget on the page stays alive if its state moved with it."""

from __future__ import annotations

from fabric_kernel.errors import FabricError
from fabric_kernel.sandbox.live import LiveSandbox
from fabric_kernel.sandbox.messages import Message, encode, new_header


class Comms:
    def __init__(self) -> None:
        self._open: set[str] = set()

    def follow(self, message: Message) -> Message:
        """Note a message in either direction. Returns it as frontends should get it."""
        if message.kind not in ("comm_open", "comm_close"):
            return message
        content = message.read()
        comm_id, data = str(content.get("comm_id")), content.get("data")
        was_open = comm_id in self._open
        if message.kind == "comm_close":
            self._open.discard(comm_id)
            return message
        self._open.add(comm_id)
        if was_open and content.get("target_name") == "jupyter.widget" and isinstance(data, dict):
            # To open it again would make a second model, which the views on the page never hear of.
            update = encode({"comm_id": comm_id, "data": data | {"method": "update"}})
            return message._replace(header=new_header("comm_msg"), content=update)
        return message

    async def drop_lost(self, sandbox: LiveSandbox) -> set[str]:
        """Forget, and return, those that a new kernel does not have. It must have its state by now."""
        if not self._open or sandbox.has_inherited_cell:
            return set()
        try:
            reply = await sandbox.ask(Message.new("shell", "comm_info_request", {}))
        except FabricError:
            return set()  # The kernel after it is asked too.
        alive = reply.read().get("comms")
        lost = self._open.difference(alive if isinstance(alive, dict) else ())
        self._open -= lost
        return lost
