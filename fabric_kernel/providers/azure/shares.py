"""The file shares on which finished jobs leave their results, so that their containers can stop."""

from __future__ import annotations

import asyncio
import hashlib
from typing import Any

_API = {"api-version": "2023-05-01"}
_ACCOUNT_SECONDS = 300


class Shares:
    """They are in one storage account for the resource group, which costs nothing while it is empty."""

    def __init__(self, client: Any, subscription: str, group: str, region: str) -> None:
        """`client` is any of Azure's management clients."""
        self._client, self._region = client, region
        place = f"/subscriptions/{subscription}/resourceGroups/{group}"
        self._account = "fabric" + hashlib.sha256(f"{place} {region}".lower().encode()).hexdigest()[:16]
        self._path = f"{place}/providers/Microsoft.Storage/storageAccounts/{self._account}"

    async def create(self, name: str) -> dict[str, str]:
        """The `azureFile` of a container group's volume. Its key goes to Azure, not into the container."""
        if (await self._request("GET", "", 404)).status_code == 404:
            account = {"location": self._region, "kind": "StorageV2", "sku": {"name": "Standard_LRS"}}
            await self._request("PUT", "", json=account)
        async with asyncio.timeout(_ACCOUNT_SECONDS):
            while (await self._request("GET", "")).json()["properties"]["provisioningState"] != "Succeeded":
                await asyncio.sleep(2)
        await self._request("PUT", f"/fileServices/default/shares/{name}", 409, json={})
        key = (await self._request("POST", "/listKeys")).json()["keys"][0]["value"]
        return {"shareName": name, "storageAccountName": self._account, "storageAccountKey": key}

    async def delete(self, name: str) -> None:
        await self._request("DELETE", f"/fileServices/default/shares/{name}", 404)

    async def _request(self, method: str, path: str, harmless: int = 0, **body: Any) -> Any:
        from azure.core.exceptions import HttpResponseError
        from azure.core.rest import HttpRequest

        response = await self._client.send_request(
            HttpRequest(method, self._path + path, params=_API, **body)
        )
        if response.status_code >= 400 and response.status_code != harmless:
            raise HttpResponseError(response=response)
        return response
