"""The global random generators, as JSON, so that a `%%fabric` cell draws what a plain cell would."""

from __future__ import annotations

import importlib.util
import json
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.recipes import explain


def _set_numpys(random: Any, state: dict[str, Any]) -> None:
    kinds = {name: getattr(random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
    if state["bit_generator"] != random.get_state(False)["bit_generator"]:
        random.set_bit_generator(kinds[state["bit_generator"]]())
    # NumPy would read outside the key at any other position.
    if not 0 <= state["state"].get("pos", 0) <= 624 or not 0 <= state.get("buffer_pos", 0) <= 4:
        raise ValueError("the position is out of range")
    random.set_state(state)


# For each module: how to read its generator, and how to set it from JSON.
_GENERATORS: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "random": (
        lambda random: random.getstate(),
        lambda random, state: random.setstate((state[0], tuple(state[1]), state[2] and float(state[2]))),
    ),
    "numpy.random": (lambda random: random.get_state(False), _set_numpys),
    "torch": (
        lambda torch: bytes(torch.get_rng_state().tolist()).hex(),
        lambda torch, state: torch.set_rng_state(torch.tensor(list(bytes.fromhex(state)), dtype=torch.uint8)),
    ),
}


@shell_requests.random_states.handler
def random_states(context: Context) -> dict[str, str]:
    return {
        name: json.dumps(read(sys.modules[name]), default=lambda array: array.tolist())
        for name, (read, _) in _GENERATORS.items()
        if name in sys.modules
    }


@shell_requests.give_random_states.handler
def give_random_states(context: Context) -> dict[str, str]:
    states = random_states(context)
    for name, state in states.items():
        seed, module = zlib.crc32(state.encode()), sys.modules[name]
        (module.default_generator.manual_seed if name == "torch" else module.seed)(seed)
    return states


@shell_requests.set_random_states.handler
def set_random_states(context: Context, states: dict[str, str]) -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _AtImport)]
    known = {name: states[name] for name in _GENERATORS if name in states}
    for name in known.keys() & sys.modules.keys():
        _set(name, known.pop(name))
    if known:
        sys.meta_path.insert(0, _AtImport(known))


def _set(name: str, state: str) -> None:
    try:
        _GENERATORS[name][1](sys.modules[name], json.loads(state))
    except Exception as error:
        raise AgentError(f"The random state of {name} could not be set ({explain(error)}).") from None


class _AtImport:
    """Sets a generator once the cell imports its module, which may be slow to import or never needed."""

    def __init__(self, states: dict[str, str]) -> None:
        self._states = states

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (state := self._states.pop(name, None)) is None:
            return None
        spec: Any = importlib.util.find_spec(name)
        self._states[name] = state  # A library may only be asking whether the module exists.
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_set(module: Any) -> None:
                del spec.loader.exec_module
                execute(module)
                _set(name, state)

            spec.loader.exec_module = execute_and_set
        return spec
