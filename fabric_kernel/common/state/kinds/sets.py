"""The steps that fill a set and bring back its order."""

from __future__ import annotations

from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds import set_order, set_tables
from fabric_kernel.common.state.kinds.containers import Members, frozen
from fabric_kernel.common.state.recipes import Items, Recipe, builder, reducer
from fabric_kernel.common.state.storage import Data

WORTH_SPLITTING = 1000


def set_steps(saving: Saving, items: Any, *, may_split: bool = True) -> list[Any]:
    base: Any = set if isinstance(items, set) else frozenset
    may_split = may_split and base.__len__(items) > WORTH_SPLITTING
    placed, layout, others = set_order.describe(items, may_split=may_split)
    if not layout and len(placed) > 1 and id(items) in saving.variable_ids:
        saving.notice("this set may come back in another order. Keep a list where the order matters.")
    if not layout or len(placed) + len(others) < 2:
        return [Items("set", (placed,), copied=True)]
    checksum, size, had_removals, ends = *layout[:3], saving.store.put(layout[3])
    filling, rest = (Items("ordered set", (members,), copied=True) for members in (placed, others))
    if not others:
        return [filling, (keep_set_order, checksum, size, had_removals, ends)]
    return [filling, (place_first_members, checksum, size, ends), rest, (confirm_set_order,)]


@builder
def keep_set_order(
    loading: Loading, target: Any, checksum: int, size: int, had_removals: bool, ends: Data
) -> None:
    members, slots = loading.memo.pop(("members", id(target)), []), loading.fetcher.read(ends)
    if type(members) is Members and members.are_finished:
        set_order.arrange_own(target, members, checksum, size, had_removals, slots)
    else:
        loading.later(lambda: set_order.arrange(target, members, checksum, size, had_removals, slots))


@builder
def place_first_members(loading: Loading, target: Any, checksum: int, size: int, ends: Data) -> None:
    """Until the others have filled the slots on the way to them, a lookup may miss these."""
    members, layout = loading.memo["members", id(target)], (checksum, size, False, loading.fetcher.read(ends))
    loading.memo["first members", id(target)] = members[:], layout
    if members.are_finished:
        set_order.arrange_own(target, members, *layout)


@builder
def confirm_set_order(loading: Loading, target: Any) -> None:
    members = loading.memo.pop(("members", id(target)))
    first, layout = loading.memo.pop(("first members", id(target)))

    def close_gaps() -> None:
        """They remain if the others hash differently here."""
        if not all(map(set.__contains__.__get__(target), first)):
            present = list(set.__iter__(target))
            set.clear(target)
            set.update(target, present)

    def fill_again() -> None:
        if set(map(id, set.__iter__(target))) == set(map(id, members)):
            set.clear(target)
            set.update(target, first)
            set_order.arrange_own(target, first, *layout)
            set.update(target, members[len(first) :])
        close_gaps()

    if members.are_finished:
        close_gaps()
    else:
        loading.later(fill_again)


def frozen_order_steps(saving: Saving, items: Any) -> list[Any]:
    """For an instance of a subclass of `frozenset`, which its constructor fills."""
    filling, *ordering = set_steps(saving, items, may_split=False)
    return [(note_members, *filling.columns), *ordering] if ordering else []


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
