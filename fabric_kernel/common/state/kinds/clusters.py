"""Dask's clients and futures, which stand for something in a scheduler."""

from __future__ import annotations

import sys
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, reducer

_CLIENT = "a Dask client, which belongs to its kernel"


@reducer("distributed.Future", "distributed.BaseActorFuture", "distributed.Actor", subclasses=True)
def _future(saving: Saving, future: Any) -> Recipe:
    raise Unmovable("a Dask future, whose result is on its cluster; gather or compute it first")


@reducer("distributed.Client", subclasses=True)
def _client(saving: Saving, client: Any) -> Recipe:
    """`undo` and `restore` leave a cluster running, so they must leave its client too."""
    operations = sys.modules.get("fabric_kernel.common.cluster.operations")
    if not (operations and operations.client_named(client.id)):
        raise Unmovable(_CLIENT)
    saving.notice("it comes back only in this kernel, while its cluster runs.")
    return Recipe(cluster_client, client.id)


@builder
def cluster_client(name: str) -> Any:
    operations = sys.modules.get("fabric_kernel.common.cluster.operations")
    if client := operations and operations.client_named(name):
        return client
    raise Unmovable(f"{_CLIENT}; `%fabric cluster` makes another")
