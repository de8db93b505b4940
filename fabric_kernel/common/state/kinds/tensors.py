"""PyTorch: storages are stored once and stay shared. Where their device is missing, they land on another."""

from __future__ import annotations

import sys
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.instances import attribute_steps, new_instance, reduce_instance
from fabric_kernel.common.state.recipes import Recipe, builder, reducer, set_attribute
from fabric_kernel.common.state.storage import Data, Stream

COPIED_AT_ONCE = 16 << 20
_ACCELERATORS = ("cuda", "xpu")  # Not a Mac's `mps`, which can't hold float64.


@builder
def torch_device(loading: Loading, name: str) -> Any:
    import torch

    key = ("device", name)
    if key not in loading.memo:
        others = [f"{kind}:0" for kind in _ACCELERATORS if kind != name.partition(":")[0]]
        loading.memo[key] = next(filter(_is_here, [name, *others]), "cpu")
    if (found := loading.memo[key]) != name:
        place = "the CPU" if found == "cpu" else found
        loading.notice(f"moved to {place}, as there is no {name} device here.")
    return torch.device(found)


def _is_here(device: str) -> bool:
    try:
        return sys.modules["torch"].empty(0, device=device) is not None
    except (RuntimeError, AssertionError, ImportError):
        return False


@reducer("torch.device")
def _device(saving: Saving, device: Any) -> Recipe:
    saving.modules.add("torch")
    return Recipe(torch_device, str(device), keeps_identity=False)


def _bytes_of(storage: Any) -> Any:
    import ctypes

    return (ctypes.c_ubyte * storage.nbytes()).from_address(storage.data_ptr()) if storage.nbytes() else b""


@builder
def new_storage(loading: Loading, size: int, data: Data, device: Any) -> Any:
    import torch

    storage = torch.UntypedStorage(size, device="cpu")
    loading.fetcher.read_into(data, _bytes_of(storage))
    return storage if device.type == "cpu" else torch.UntypedStorage(size, device=device).copy_(storage)


@builder
def storage_of_array(values: Any) -> Any:
    import torch

    return torch.from_numpy(values.reshape(-1, order="A").view("u1")).untyped_storage()


@reducer("torch.UntypedStorage")
def _storage(saving: Saving, storage: Any) -> Recipe:
    size = storage.nbytes()
    if storage.device.type != "cpu":
        stream = Stream(saving.store)
        for start in range(0, size, COPIED_AT_ONCE):
            part = storage[start : start + COPIED_AT_ONCE].cpu()
            stream.write(memoryview(_bytes_of(part)).cast("B"))
        return Recipe(new_storage, size, stream.finish(), storage.device)
    first = saving.memo.setdefault(("memory", storage.data_ptr(), size), storage)
    if size and hasattr(first, "__array_interface__"):
        return Recipe(storage_of_array, first)
    return Recipe(new_storage, size, saving.store.put(_bytes_of(storage)), storage.device)


@builder
def typed_storage(storage: Any, dtype: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


@reducer("torch.TypedStorage")
def _typed_storage(saving: Saving, storage: Any) -> Recipe:
    return Recipe(typed_storage, storage._untyped_storage, storage.dtype)


@builder
def tensor_of_newer_type(storage: Any, *arguments: Any) -> Any:
    """For such types as uint16 and float8, PyTorch saves a bare storage, and loads only a wrapped one."""
    import torch

    return torch._utils._rebuild_tensor_v3(typed_storage(storage, torch.uint8), *arguments)


@reducer("torch.Tensor", subclasses=True)
def _tensor(saving: Saving, tensor: Any) -> Recipe:
    recipe = reduce_instance(saving, tensor)
    if isinstance(tensor, sys.modules["torch"].nn.parameter.UninitializedTensorMixin):
        return recipe
    if getattr(recipe.arguments[0], "__name__", "") == "_rebuild_tensor_v3":
        recipe = Recipe(tensor_of_newer_type, *recipe.arguments[1:], steps=recipe.steps)
    if tensor.grad_fn is not None:
        saving.notice("a tensor keeps its values, but not the graph that computed it.")
        return recipe
    if tensor.grad is not None:
        recipe.steps.append((set_attribute, "grad", tensor.grad))
    if tensor._backward_hooks:
        recipe.steps.append((set_attribute, "_backward_hooks", tensor._backward_hooks))
    return recipe


@reducer("torch.Module", subclasses=True)
def _parametrized(saving: Saving, module: Any) -> Recipe | None:
    """These, as `weight_norm` makes them, refuse pickle only because it can't carry their class."""
    if "parametrizations" not in vars(module).get("_modules", ()):
        return None
    return Recipe(new_instance, type(module), steps=attribute_steps(saving, module))
