"""The login and the place, for both Azure providers."""

from __future__ import annotations

import functools
import os
import re
import shutil
from abc import abstractmethod
from typing import Any, ClassVar

from fabric_kernel.config.target import Target
from fabric_kernel.errors import AuthError, FabricError, ProviderError
from fabric_kernel.providers.contract import Host
from fabric_kernel.providers.sdk import SdkProvider

_SECRET = "AZURE_CLIENT_SECRET"
_PRINCIPAL = ("AZURE_TENANT_ID", "AZURE_CLIENT_ID", _SECRET)
_NO_SUCH_PLACE = ("SubscriptionNotFound", "ResourceGroupNotFound", "SandboxGroupNotFound")


class AzureProvider(SdkProvider):
    """Logs in as a service principal if its secret is set, else through the Azure CLI.

    Azure's default chain is never used: it would ask the metadata address of whatever network this is.
    """

    title = "Azure"
    settings: ClassVar[tuple[str, ...]] = ("AZURE_SUBSCRIPTION_ID", "AZURE_RESOURCE_GROUP", "AZURE_REGION")

    def __init__(self, target: Target, host: Host) -> None:
        super().__init__(target, host)
        self.keys = _PRINCIPAL if self.key(_SECRET) else ()

    @abstractmethod
    def _new_client(self, credential: Any, endpoint: str | None) -> Any:
        """The SDK's client, which must not retry: a repeated call could make a second sandbox."""

    def _why_no_credentials(self) -> str | None:
        for name in self.settings:
            if not self.key(name):
                return self.host.secrets.how_to_set(name)
            # These become parts of the address that the token goes to, and a sandbox may have written `.env`.
            if not re.fullmatch(r"[a-z0-9]+" if name == "AZURE_REGION" else r"[\w().-]+", self.key(name)):
                return f"{name} is not a name that Azure has. Write it as `az` shows it, such as westus2."
        if not (self.keys or shutil.which("az")):
            return f"Install the Azure CLI and run `az login`, or set {', '.join(_PRINCIPAL)}."
        return super()._why_no_credentials()

    @functools.cached_property
    def _credential(self) -> Any:
        from azure.identity.aio import AzureCliCredential, ClientSecretCredential

        return ClientSecretCredential(*map(self.key, _PRINCIPAL)) if self.keys else AzureCliCredential()

    @functools.cached_property
    def client(self) -> Any:
        return self._new_client(self._credential, os.environ.get("FABRIC_AZURE_API_URL"))

    async def close(self) -> None:
        for name in ("client", "_credential"):
            if opened := vars(self).pop(name, None):
                await opened.close()

    def _translate(self, error: Exception) -> FabricError:
        from azure.core.exceptions import ClientAuthenticationError

        if any(code in str(error) for code in _NO_SUCH_PLACE):
            return ProviderError(f"Azure refused: {self.detail(error)}. Check {', '.join(self.settings)}.")
        if isinstance(error, ClientAuthenticationError) or self._status_of(error) in (401, 403):
            login = f"Check {', '.join(self.keys)}" if self.keys else "Run `az login`"
            return AuthError(
                f"Azure refused the login: {self.detail(error)}. {login}, and the login's roles."
            )
        return super()._translate(error)

    def _retry_after(self, error: Exception) -> float | None:
        seconds = error.response.headers.get("Retry-After", "")  # type: ignore[attr-defined]
        return int(seconds) if seconds.isdecimal() else None

    def _status_of(self, error: Exception) -> int | None:
        status = getattr(error, "status_code", getattr(error, "status", None))
        return 402 if status and "quota" in str(error).lower() else status
