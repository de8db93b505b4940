"""The comms that frontends hold open, and the last state of each that is a widget."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from fabric_kernel.sandbox.messages import Message, encode, new_header

WIDGET = "jupyter.widget"
MAX_STATES = 64 << 20
_MODEL_KEYS = ("model_name", "model_module", "model_module_version")


class _Trait(NamedTuple):
    state: dict[str, Any]
    """Empty if the whole value is a buffer."""
    buffers: list[tuple[list[Any], bytes]]
    size: int


class Comms:
    def __init__(self) -> None:
        self.targets: dict[str, str] = {}
        """The target's name of each open comm."""
        self._states: dict[str, dict[str, _Trait]] = {}
        self._size = 0

    @property
    def has_every_state(self) -> bool:
        return all(comm in self._states for comm, target in self.targets.items() if target == WIDGET)

    def follow(self, message: Message) -> Message:
        """Note a message in either direction. Returns it as frontends should get it."""
        if not message.kind.startswith("comm_"):
            return message
        content = message.read()
        comm, data = str(content.get("comm_id")), content.get("data")
        data = data if isinstance(data, dict) else {}
        if message.kind == "comm_close":
            self.forget([comm])
        elif message.kind == "comm_msg" and data.get("method") == "update":
            self._update(comm, data, message)
        elif message.kind == "comm_open":
            was_open = comm in self.targets
            self.forget([comm])
            self.targets[comm] = str(content.get("target_name"))
            if self.targets[comm] == WIDGET:
                self._states[comm] = {}
                self._update(comm, data, message)
                if was_open:
                    # To open it again would make a second model, which the views on the page never hear of.
                    update = encode({"comm_id": comm, "data": data | {"method": "update"}})
                    return message._replace(header=new_header("comm_msg"), content=update)
        return message

    def forget(self, comms: Iterable[str]) -> None:
        for comm in comms:
            self.targets.pop(comm, None)
            self._drop_state(comm)

    def state_of(self, comm: str) -> tuple[dict[str, Any], list[bytes]] | None:
        """The data and buffers with which a widget answers `request_state`."""
        if comm not in self._states:
            return None
        traits = self._states[comm].values()
        state = {key: value for trait in traits for key, value in trait.state.items()}
        buffers = [each for trait in traits for each in trait.buffers]
        data = {"method": "update", "state": state, "buffer_paths": [path for path, _ in buffers]}
        return data, [buffer for _, buffer in buffers]

    def all_states(self) -> tuple[dict[str, Any], list[bytes]]:
        """The data and buffers with which ipywidgets answers `request_states`."""
        states, paths, buffers = {}, [], []
        for comm in self._states:
            data, own_buffers = self.state_of(comm) or ({}, [])
            model = {key: data["state"].get(f"_{key}") for key in _MODEL_KEYS}
            states[comm] = model | {"state": data["state"]}
            paths += [[comm, "state", *path] for path in data["buffer_paths"]]
            buffers += own_buffers
        return {"method": "update_states", "states": states, "buffer_paths": paths}, buffers

    def _update(self, comm: str, data: dict[str, Any], message: Message) -> None:
        traits, state, paths = self._states.get(comm), data.get("state"), data.get("buffer_paths") or []
        if traits is None or not (isinstance(state, dict) and isinstance(paths, list)):
            return
        buffers: dict[str, list[tuple[list[Any], bytes]]] = {}
        for path, buffer in zip(paths, message.buffers, strict=False):
            if isinstance(path, list) and path:
                buffers.setdefault(str(path[0]), []).append((path, buffer))
        for key in (keys := [*state, *(buffers.keys() - state.keys())]):
            own = buffers.get(key, [])
            size = len(message.content) // len(keys) + sum(len(buffer) for _, buffer in own)
            self._size += size - (traits[key].size if key in traits else 0)
            traits[key] = _Trait({key: state[key]} if key in state else {}, own, size)
        if self._size > MAX_STATES:
            self._drop_state(comm)

    def _drop_state(self, comm: str) -> None:
        self._size -= sum(trait.size for trait in self._states.pop(comm, {}).values())
