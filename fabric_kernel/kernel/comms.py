"""The comms that frontends hold open. A widget on the page stays alive if its state moved with it."""

from __future__ import annotations

from fabric_kernel.sandbox.messages import Message, encode, new_header


class Comms:
    def __init__(self) -> None:
        self._open: set[str] = set()
        self._orphans: set[str] = set()
        """Open in frontends, and not in the current kernel process."""

    @property
    def has_orphans(self) -> bool:
        return bool(self._orphans)

    def follow(self, message: Message) -> Message:
        """Note a message in either direction. Returns it as frontends should get it."""
        if message.kind not in ("comm_open", "comm_close"):
            return message
        content = message.read()
        comm_id, data = str(content.get("comm_id")), content.get("data")
        was_open = comm_id in self._open
        self._orphans.discard(comm_id)
        if message.kind == "comm_close":
            self._open.discard(comm_id)
            return message
        self._open.add(comm_id)
        if was_open and content.get("target_name") == "jupyter.widget" and isinstance(data, dict):
            # To open it again would make a second model, which the views on the page never hear of.
            update = encode({"comm_id": comm_id, "data": data | {"method": "update"}})
            return message._replace(header=new_header("comm_msg"), content=update)
        return message

    def kernel_changed(self) -> None:
        self._orphans = set(self._open)

    def close_orphans(self) -> set[str]:
        orphans, self._orphans = self._orphans, set()
        self._open -= orphans
        return orphans
