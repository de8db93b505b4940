"""The provider contract suite. Needs `pytest` and `pytest-asyncio`.

Subclass `ProviderContract` in a test module and give it a `target` fixture.
"""

import pytest

pytest.register_assert_rewrite("fabric_kernel.testing.kernels", "fabric_kernel.testing.machines")

from fabric_kernel.testing.kernels import KernelContract  # noqa: E402


class ProviderContract(KernelContract):
    """Every test that a provider must pass."""


__all__ = ["ProviderContract"]
