"""The steps that fill a set and bring back its order."""

from __future__ import annotations

from operator import is_
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import set_order, set_tables
from fabric_kernel.common.state.kinds.containers import Members, frozen
from fabric_kernel.common.state.recipes import Items, Recipe, builder, reducer
from fabric_kernel.common.state.storage import Data

REORDERED = (
    "this set comes back in another order, as its members hash differently here. "
    "Keep a list where the order matters."
)


def set_steps(saving: Saving, items: Any, *, may_split: bool = True) -> list[Any]:
    placed, layout, others, fingerprint = set_order.describe(items, may_split=may_split)
    is_variable = id(items) in saving.variable_ids
    if not layout and len(placed) > 1 and is_variable:
        saving.notice("this set may come back in another order. Keep a list where the order matters.")
    if not layout or len(placed) + len(others) < 2:
        return [Items("set", (placed,), copied=True)]
    checksum, size, had_removals, ends = *layout[:3], saving.store.put(layout[3])
    filling, rest = (Items("ordered set", (members,), copied=True) for members in (placed, others))
    if others:
        placing = (place_first_members, checksum, size, ends)
        return [filling, placing, rest, (check_set_table, fingerprint, is_variable)]
    steps = [filling, (keep_set_order, checksum, size, had_removals, ends)]
    return [*steps, (check_set_order,)] if is_variable else steps


@builder
def keep_set_order(
    loading: Loading, target: Any, checksum: int, size: int, had_removals: bool, ends: Data
) -> None:
    members, slots = loading.memo.get(("members", id(target)), []), loading.fetcher.read(ends)
    if type(members) is Members and members.are_finished:
        set_order.arrange_own(target, members, checksum, size, had_removals, slots)
    else:
        loading.later(lambda: set_order.arrange(target, members, checksum, size, had_removals, slots))


@builder
def place_first_members(loading: Loading, target: Any, checksum: int, size: int, ends: Data) -> None:
    """Until the others have filled the slots on the way to them, a lookup may miss these."""
    if (members := loading.memo["members", id(target)]).are_finished:
        set_order.arrange_own(target, members, checksum, size, False, loading.fetcher.read(ends))


@builder
def check_set_table(loading: Loading, target: Any, fingerprint: int, is_variable: bool) -> None:
    """Members that hash differently here leave gaps on the way to those that were placed."""
    del loading.memo["members", id(target)]
    if not set_tables.HAS_KNOWN_LAYOUT or set_tables.fingerprint(set_tables.table_of(target)) != fingerprint:
        present = list(set.__iter__(target))
        set.clear(target)
        set.update(target, present)
        if is_variable:
            loading.notice(REORDERED)


@builder
def check_set_order(loading: Loading, target: Any) -> None:
    members = loading.memo["members", id(target)]

    def compare() -> None:
        # By hashes, since a member's `==` may do anything.
        is_alike = all(map(is_, set.__iter__(target), members))
        if not is_alike and list(map(hash, set.__iter__(target))) != list(map(hash, members)):
            loading.notice(REORDERED)

    loading.later(compare)


def frozen_order_steps(saving: Saving, items: Any) -> list[Any]:
    """For an instance of a subclass of `frozenset`, which its constructor fills."""
    filling, *ordering = set_steps(saving, items, may_split=False)
    return [(note_members, *filling.columns), ordering[0]] if ordering else []


@builder
def note_members(loading: Loading, target: Any, members: list[Any]) -> None:
    loading.memo["members", id(target)] = members


@builder
def new_set() -> set[Any]:
    return set()


@reducer("builtins.set")
def _set(saving: Saving, value: set[Any]) -> Recipe:
    return Recipe(new_set, steps=set_steps(saving, value))


@builder
def frozen_in_order(loading: Loading, items: set[Any]) -> Any:
    def copy_order_if_alike() -> None:
        if set(map(id, result)) == set(map(id, items)):
            set_tables.copy(result, items)

    result = frozen(loading, items)
    if ("hashed", id(items)) in loading.memo:
        loading.later(copy_order_if_alike)
    else:
        set_tables.copy(result, items)
    return result


@reducer("builtins.frozenset")
def _frozenset(saving: Saving, value: frozenset[Any]) -> Recipe:
    steps = set_steps(saving, value)
    return Recipe(frozen_in_order if len(steps) > 1 else frozen, Recipe(new_set, steps=steps))
