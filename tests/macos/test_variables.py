import ctypes
import mmap
import sys
import types

import pytest

from fabric_kernel.common.state import regions
from fabric_kernel.common.state.kinds.memory import address_of
from fabric_kernel.common.state.kinds.tensors import torch_device


class RegionWithPath(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_uint32) for name in ("protection", "max_protection", "inheritance", "flags")),
        ("offset", ctypes.c_uint64),
        ("counts", ctypes.c_uint32 * 14),
        ("address", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("vnode", ctypes.c_char * 152),
        ("path", ctypes.c_char * 1024),
    ]


def test_mapped_files_are_found_without_proc(tmp_path, monkeypatch, on_macos):
    (path := tmp_path / "array.bin").write_bytes(bytes(3 * mmap.PAGESIZE))
    with path.open("r+b") as file:
        shared = mmap.mmap(file.fileno(), 10, offset=mmap.PAGESIZE)
        private = mmap.mmap(file.fileno(), 10, access=mmap.ACCESS_COPY)
    maps = [shared, private, mmap.mmap(-1, 10)]
    real = [*regions._regions(0)]

    def proc_pidinfo(pid, flavor, address, buffer, size):
        assert (flavor, size) == (8, ctypes.sizeof(RegionWithPath))
        for each in real:
            if each.end > address.value:
                answer = RegionWithPath.from_buffer(buffer)
                answer.address, answer.size, answer.offset = each.start, each.end - each.start, each.offset
                answer.path, answer.inheritance = each.path.encode(), not each.is_shared
                return size
        return 0

    on_macos(regions)
    monkeypatch.setattr(regions, "open", None, raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(proc_pidinfo=proc_pidinfo))
    found = [regions.shared_file(each, address_of(each)) for each in maps]
    assert found == [(str(path), mmap.PAGESIZE), None, None]
    assert str(path) in regions.mapped_paths()


@pytest.mark.parametrize(
    ("saved", "here", "chosen"),
    [
        ("mps:0", ["mps:0"], "mps:0"),
        ("mps:0", ["cuda:0"], "cuda:0"),
        ("mps:0", [], "cpu"),
        ("cuda:0", ["mps:0"], "cpu"),
        ("cuda:1", ["cuda:0"], "cpu"),
    ],
)
def test_a_missing_device_gives_way_to_the_targets_accelerator(monkeypatch, saved, here, chosen):
    def empty(size, device):
        if device not in here:
            raise RuntimeError(f"PyTorch is not linked with support for {device}")
        return []

    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(empty=empty, device=str))
    notices = []
    assert torch_device(types.SimpleNamespace(memo={}, notice=notices.append), saved) == chosen
    assert len(notices) == (chosen != saved)
