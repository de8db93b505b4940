"""Walks objects, without recursion, and writes the instructions that rebuild them."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterator
from itertools import islice, repeat
from typing import Any

from fabric_kernel.common.state import bulk, unnoticed
from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.kinds import nans, omissions, recipe_for
from fabric_kernel.common.state.kinds.containers import (
    fill,
    fill_from,
    fill_in_bulk,
    frozen,
    new_dict,
    new_list,
    new_tuple,
    unpickled,
)
from fabric_kernel.common.state.kinds.instances import new_as_parent, new_by_protocol, new_instance
from fabric_kernel.common.state.kinds.sets import frozen_in_order
from fabric_kernel.common.state.recipes import (
    ATOMS,
    DROP,
    FAIL,
    LINK,
    MAKE,
    SPLIT,
    STEP,
    Items,
    Recipe,
    Unmovable,
    call,
    explain,
    optional,
    spread,
)
from fabric_kernel.common.state.segments import segments
from fabric_kernel.common.state.storage import STOPS, Data, Inline, Stored, as_constant, put_constants
from fabric_kernel.common.state.subgraphs import packing, unpacking

LONG_TEXT = 1024
PAGE_LENGTH = 50_000
PAGE_BYTES = 2 << 20
# Reducers that invent new objects without end would otherwise fill the memory.
MAX_DEPTH = 2_000_000
MAX_UNMADE = 250_000
# A record starts again, with subgraphs, once it has followed this many objects one by one, and that has cost
# more than it would to store its data again.
MANY_OBJECTS = 2000
BYTES_PER_OBJECT = 1024
MAX_SUBGRAPHS = 32
MAX_SUBGRAPH_DEPTH = 250
# Attempts at subgraphs end after this many, or once they have wasted this many times the largest's bytes.
MAX_ATTEMPTS = 24
MAX_WASTE = 3
# Each try writes a constructor's arguments again. Pickle, which does the same, gives up sooner.
MAX_TRIES_IN_A_CYCLE = 300
CONSTRUCTORS = (call, new_by_protocol, new_as_parent)
# The builders of the objects that a subgraph may start at.
SUBGRAPH_ROOTS = (new_list, new_dict, new_instance, new_by_protocol, new_tuple, frozen, frozen_in_order)


@dataclasses.dataclass
class Record:
    """One value. A link is `(record's key, object's number)`, where "" is this record."""

    key: str
    pages: list[Data] = dataclasses.field(default_factory=list)
    links: list[tuple[str, int]] = dataclasses.field(default_factory=list)
    borrowed: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    chunks: list[str] = dataclasses.field(default_factory=list)
    size: int = 0
    failure: str | None = None


class TooLarge(Exception):
    pass


class Writer:
    """Writes records that share objects: each object belongs to the first record that reaches it."""

    def __init__(self, saving: Saving, max_objects: float = float("inf")) -> None:
        self._saving, self._max_objects = saving, max_objects
        self._places: dict[int, tuple[str, int]] = {}
        self._failed: dict[int, str] = {}
        # Ids mean something only while their objects live.
        self._alive: list[Any] = []
        self._subgraphs: list[packing.Subgraph] = []
        self._stack: list[tuple[int, Iterator[Any]]] = []
        self._borrowed_before: list[Any] = []

    def write(self, key: str, value: Any) -> Record:
        """A value that holds something unmovable is still written, for the objects that others share."""
        try:
            return self._write(key, value, with_subgraphs=False)
        except bulk.ManySmallObjects:
            # Leaving the block frees the first try's references, which would make objects look shared.
            self._borrowed_before = [item for _, item in self._record.borrowed]
        return self._write(key, value, with_subgraphs=True)

    def _write(self, key: str, value: Any, with_subgraphs: bool) -> Record:
        self._record = record = Record(key)
        self._may_restart = not with_subgraphs and len(self._subgraphs) < MAX_SUBGRAPHS
        self._attempts_left = MAX_ATTEMPTS if with_subgraphs else 0
        self._too_many = MANY_OBJECTS
        self._wasted_bytes: list[int] = []
        self._page: list[Any] = []
        self._page_bytes = self._made = self._segments = 0
        self._own_places: dict[int, tuple[str, int]] = {}
        self._link_numbers: dict[int, int] = {}
        self._unmade: dict[int, tuple[Recipe, int]] = {}
        self._cycles: dict[int, int] = {}
        self._edges: list[int] = []
        self._seeds: list[int] = []
        places_before, alive_before, subgraphs_before = (
            len(self._places),
            len(self._alive),
            len(self._subgraphs),
        )
        memo_before, failed_before = len(self._saving.memo), len(self._failed)
        try:
            self._walk(value)
            self._end_page()
        except Exception as error:
            while len(self._places) > places_before:
                self._places.popitem()
            self._saving.store.take_count()
            del self._subgraphs[subgraphs_before:]
            if isinstance(error, bulk.ManySmallObjects):
                # What reducers noted, such as which connection came first, was about the abandoned record.
                while len(self._saving.memo) > memo_before:
                    self._saving.memo.popitem()
                while len(self._failed) > failed_before:
                    self._failed.popitem()
                del self._alive[alive_before:]
                raise
            return Record(key, failure=f"it could not be saved ({explain(error)})")
        finally:
            self._stack.clear()  # Its generators refer to this writer, and would keep the objects alive.
        if self._seeds:
            direct = id(value) in self._failed
            spread(self._failed, self._seeds, zip(self._edges[::2], self._edges[1::2], strict=True))
            if id(value) in self._failed:
                record.failure = (
                    f"it {'is' if direct and self._made < 2 else 'holds'} {self._failed[id(value)]}"
                )
        record.chunks, record.size = self._saving.store.take_count()
        record.size += sum(len(page) for page in record.pages if isinstance(page, bytes))
        return record

    def _walk(self, root: Any) -> None:
        page, edges, places, own_places = self._page, self._edges, self._places, self._own_places
        stack = self._stack
        stack.append((0, iter((root,))))
        while stack:
            holder, children = stack[-1]
            for child in children:
                kind = type(child)
                if kind is str or kind is bytes:
                    if len(child) < LONG_TEXT:
                        page.append(child)
                        continue
                elif type(kind) is type and kind in ATOMS:
                    if child == child or kind is not float:
                        page.append(child)
                        continue
                elif kind is Stored or kind is Inline:
                    page.append(as_constant(child))
                    self._page_bytes += len(child)
                    continue
                identity = id(child)
                if holder:
                    edges += (holder, identity)
                if identity in places or identity in own_places:
                    self._link(child)
                elif recipe := self._begin(child):
                    follow = self._follow_subgraph if self._attempts_left else self._follow
                    stack.append((0 if recipe.build is optional else identity, follow(child, recipe)))
                    break
            else:
                stack.pop()
            if len(page) > PAGE_LENGTH or self._page_bytes > PAGE_BYTES:
                self._end_page()
            if len(stack) > MAX_DEPTH or len(self._unmade) > MAX_UNMADE or self._made > self._max_objects:
                raise TooLarge("its objects are nested without end")
            if self._may_restart and self._made - self._segments > self._too_many:
                self._too_many = self._worth_a_restart()
                if self._made - self._segments > self._too_many:
                    self._may_restart = False
                    if len(stack) < MAX_SUBGRAPH_DEPTH:
                        raise bulk.ManySmallObjects

    def _worth_a_restart(self) -> int:
        return max(MANY_OBJECTS, self._saving.store.size // BYTES_PER_OBJECT)

    def _begin(self, value: Any) -> Recipe | None:
        self._alive.append(value)
        if type(value) is Recipe:
            return value
        known = len(self._places) + len(self._own_places)
        try:
            if id(value) in self._unmade:
                # Its arguments lead back to it. That ends only if something on the way has been made.
                recipe, known_before = self._unmade[id(value)]
                if known == known_before:
                    raise Unmovable(f"a {type(value).__name__} that is needed to make itself")
                if recipe.build in CONSTRUCTORS:
                    recipe = self._recipe_within_a_cycle(value, recipe)
            else:
                recipe = self._recipe_for(value)
        except STOPS:
            raise
        except BaseException as error:
            reason = str(error) if isinstance(error, Unmovable) else _refusal(value, error)
            self._failed[id(value)] = reason = self._saving.redact(reason)
            self._seeds.append(id(value))
            self._page.append((FAIL, 0, reason))
            self._made += 1
            return None
        self._unmade[id(value)] = recipe, known
        return recipe

    def _recipe_for(self, value: Any) -> Recipe:
        for each in self._subgraphs:
            if id(value) in each.inside:
                return each.recipe_for(value)
        if unnoticed.is_required.get():
            unnoticed.refuse_own_hooks(self._saving, value)
        return recipe_for(self._saving, value)

    def _recipe_within_a_cycle(self, value: Any, unfinished: Recipe) -> Recipe:
        """A list that a reduction made for a constructor is still being filled, so we ask for another."""
        tries = self._cycles[id(value)] = self._cycles.get(id(value), 0) + 1
        if tries > MAX_TRIES_IN_A_CYCLE:
            return unfinished
        recipe = self._recipe_for(value)
        if (length := omissions.length_of(value)) is not None:
            recipe.steps.append((omissions.check_arrival, length))
        return recipe

    def _follow_subgraph(self, value: Any, recipe: Recipe) -> Iterator[Any]:
        """Like `_follow`, but first tries to pickle all that `value` leads to at once."""
        if recipe.build in SUBGRAPH_ROOTS and value is not recipe:
            unmade = self._unmade.pop(id(value))
            if (packed := self._try_subgraph(value)) and (yield from self._add_subgraph(packed, value)):
                recipe = packed.recipe_for(value)
            elif id(value) in self._places:
                self._link(value)
                return
            self._unmade[id(value)] = unmade
        yield from self._follow(value, recipe)

    def _try_subgraph(self, value: Any) -> packing.Subgraph | None:
        known: packing.Known = [
            self._places,
            self._unmade,
            self._saving.fixtures,
            *(each.inside for each in self._subgraphs),
        ]
        packed, size = packing.pack(self._saving, value, known, self._borrowed_before)
        self._borrowed_before = []  # Only the record's value itself is sure to hold them.
        self._attempts_left -= 1
        self._wasted_bytes.append(0 if packed else size)
        if sum(self._wasted_bytes) > MAX_WASTE * max(self._wasted_bytes):
            self._attempts_left = 0
        # What is outside is written first, so it can't be waiting for this value itself.
        return packed if packed and self._unmade.keys().isdisjoint(map(id, packed.outside)) else None

    def _add_subgraph(self, packed: packing.Subgraph, root: Any) -> Generator[Any, None, bool]:
        """Writes what is outside it. Then the subgraph follows, unless that failed or led back inside."""
        written, failures, attempts = len(self._places), len(self._seeds), self._attempts_left
        self._attempts_left = 0
        yield from packed.outside
        newly_written = islice(reversed(self._places), len(self._places) - written)
        leads_back = any(
            identity in packed.inside and packing.has_identity(packed.inside.object_with(identity))
            for identity in newly_written
        )
        if leads_back or len(self._seeds) > failures or self._may_yet_fail(packed.outside):
            self._page.append((DROP, len(packed.outside), None))
            return False
        self._attempts_left = attempts
        yield from (packed.seeded, packed.number_of(root), packed.store(self._saving.store))
        self._page += [(MAKE, len(packed.outside) + 3, unpacking.unpack_subgraph.__name__), (DROP, 1, None)]
        self._places[id(packed)] = (self._record.key, self._made)
        self._made += 1
        self._subgraphs.append(packed)
        return True

    def _may_yet_fail(self, objects: list[Any]) -> bool:
        """Whether one of these holds an unfinished object. Its failure would cost all of a subgraph."""
        exposed = {identity: "" for identity, _ in self._stack if identity}
        spread(exposed, list(exposed), zip(self._edges[::2], self._edges[1::2], strict=True))
        return not exposed.keys().isdisjoint(map(id, objects))

    def _follow(self, value: Any, recipe: Recipe) -> Iterator[Any]:
        """Yields each object that must be pushed, and writes the instructions in between."""
        page, identity = self._page, id(value)
        yield from recipe.arguments
        if identity in self._places or identity in self._own_places:
            page.append((DROP, len(recipe.arguments), None))
            self._link(value)
            return
        page.append((MAKE, len(recipe.arguments), recipe.build.__name__))
        if value is not recipe:
            self._unmade.pop(identity, None)
            places = self._places if recipe.keeps_identity else self._own_places
            places[identity] = (self._record.key, self._made)
        self._made += 1
        for step in recipe.steps:
            if type(step) is Items:
                yield from self._fill(step)
            else:
                yield from step[1:]
                page.append((STEP, len(step) - 1, step[0].__name__))

    def _fill(self, items: Items) -> Iterator[Any]:
        if len(items.columns[0]) < bulk.WORTHWHILE:
            yield items.how
            count = 1
            for column in items.columns:
                for item in list(column):
                    count += 1
                    yield item
            self._page.append((STEP, count, fill.__name__))
            return
        earlier = bulk.Earlier(self._places, self._subgraphs)
        for segment in segments(items.columns):
            yield items.how
            most_shared = self._worth_a_restart() if self._may_restart else float("inf")
            if selection := earlier.selection(self._saving.store, segment):
                yield selection
                self._page.append((STEP, 2, fill_from.__name__))
            elif packed := bulk.pack(self._saving, segment, items.copied, earlier, self._unmade, most_shared):
                yield packed.data
                yield from packed.outside
                self._add_packed(packed)
            else:
                yield from segment
                self._page.append((STEP, 1 + len(segment), fill.__name__))
            # Segments end where their content says, so pages that end with them survive an insertion.
            if len(self._page) > 2000 or self._page_bytes > 64 * 1024:
                self._end_page()

    def _add_packed(self, packed: bulk.Packed) -> None:
        if not packed.exports and not packed.nan_places:
            self._page.append((STEP, 2 + len(packed.outside), fill_in_bulk.__name__))
            return
        count = len(packed.exports)
        self._page.append((MAKE, 1 + len(packed.outside), unpickled.__name__))
        if packed.nan_places:
            self._page += (packed.nan_places, (STEP, 1, nans.put_nans.__name__))
        if count:
            self._page.append((SPLIT, 0, count))
        self._page.append((STEP, 2, fill_from.__name__))
        places = zip(repeat(self._record.key), range(self._made + 1, self._made + 1 + count))
        self._places.update(zip(map(id, packed.exports), places, strict=True))
        self._alive += packed.exports
        self._made += 1 + count
        self._segments += 1

    def _link(self, value: Any) -> None:
        identity, record = id(value), self._record
        number = self._link_numbers.get(identity)
        if number is None:
            self._link_numbers[identity] = len(record.links)
            key, position = self._places.get(identity) or self._own_places[identity]
            record.links.append(("" if key == record.key else key, position))
            if key != record.key:
                record.borrowed.append((key, value))
            if identity in self._failed:
                self._seeds.append(identity)
        # None is "the next new link", which unlike a number doesn't shift.
        self._page.append((LINK, 0, number))

    def _end_page(self) -> None:
        if self._page:
            self._record.pages.append(as_constant(put_constants(self._saving.store, self._page)))
            self._page.clear()
            self._page_bytes = 0


def _refusal(value: Any, error: BaseException) -> str:
    name = type(value).__name__
    noun = f"{'an' if name[:1].lower() in 'aeiou' else 'a'} {name}"
    if isinstance(error, TypeError) and "pickle" in explain(error):
        return f"{noun}, which can't be saved"
    return f"{noun} that failed to save ({explain(error)})"
