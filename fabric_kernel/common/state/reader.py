"""Carries out a record's instructions. A failure costs the object, and what holds it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from itertools import compress
from typing import Any

from fabric_kernel.common.state.context import Loading
from fabric_kernel.common.state.recipes import (
    DROP,
    FAIL,
    LINK,
    MAKE,
    SPLIT,
    STEP,
    Failed,
    bound_builder,
    builders_that_take_failures,
    optional,
    spread,
)
from fabric_kernel.common.state.storage import STOPS, Data

Link = tuple[str, int]


class Reader:
    def __init__(self, loading: Loading) -> None:
        self._loading = loading
        self._objects: dict[str, list[Any]] = {}
        # Equal strings load as one object, so that `is` still holds where it did.
        self._texts: dict[str, str] = {}
        # Builders note objects by id, so one that has failed must not make way for another.
        self._made: list[Any] = []
        self._modules_seen = {"__main__", "builtins"}
        self._builder = functools.cache(functools.partial(bound_builder, loading))

    def read(self, key: str, pages: list[Data], links: list[Link]) -> Any:
        """The record's value, or a `Failed`. Records must be read in the order they were written."""
        objects: list[Any] = []
        self._objects[key] = self._objects[""] = objects
        self._damaged = False
        # By number, the objects that were made in spite of failed arguments, and the others among these.
        self._sound_arguments: dict[int, list[bool]] = {}
        self._postponed: list[tuple[int, Callable[[], object]]] = []
        value, number_of_value = self._run(pages, links, objects)
        for number, finish in self._postponed:
            try:
                if type(objects[number]) is not Failed:
                    finish()
            except STOPS:
                raise
            except BaseException as error:
                objects[number], self._damaged = Failed.by(error), True
        if self._damaged:
            self._spread_failures(pages, links, objects)
        return value if number_of_value is None else objects[number_of_value]

    def _instructions(self, pages: list[Data], links: list[Link]) -> Iterator[Any]:
        new_links = iter(links)
        for page in pages:
            for entry in self._loading.fetcher.unpickle(page):
                if type(entry) is tuple and entry[0] == LINK:
                    yield LINK, 0, next(new_links) if entry[2] is None else links[entry[2]]
                else:
                    yield entry

    def _run(self, pages: list[Data], links: list[Link], objects: list[Any]) -> tuple[Any, int | None]:
        stack: list[Any] = []
        # The number of each object on the stack that this record made.
        numbers: list[Any] = []
        texts, postponed = self._texts, self._loading.postponed
        for entry in self._instructions(pages, links):
            if type(entry) is not tuple:
                stack.append(texts.setdefault(entry, entry) if type(entry) is str else entry)
                numbers.append(None)
                continue
            operation, count, detail = entry
            if operation == LINK:
                stack.append(self._objects[detail[0]][detail[1]])
                numbers.append(None if detail[0] else detail[1])
                self._damaged |= type(stack[-1]) is Failed
                continue
            if operation == SPLIT:
                items = stack[-1]
                objects += [items] * detail if type(items) is Failed else items[-detail:]
                if type(items) is not Failed:
                    del items[-detail:]
                continue
            start = len(stack) - count
            arguments = stack[start - (operation == STEP) :]
            del stack[start:], numbers[start:]
            if operation == DROP:
                continue
            if operation == FAIL:
                result, self._damaged = Failed(f"it holds {detail}"), True
            else:
                result = self._build(detail, arguments)
                if detail == "imported" and issubclass(type(result), type):
                    self._adopt_constants(result)
            if operation != STEP:
                stack.append(result)
                numbers.append(len(objects))
                objects.append(result)
                self._made.append(result)
            elif type(result) is Failed:
                stack[-1] = objects[numbers[-1]] = result
            if postponed:
                self._postponed += [(numbers[-1], finish) for finish in postponed]
                postponed.clear()
        return stack[-1], numbers[-1]

    def _adopt_constants(self, kind: type) -> None:
        """A module may know its text constants by identity, as argparse does `SUPPRESS`."""
        for home in {str(base.__module__) for base in kind.__mro__} - self._modules_seen:
            self._modules_seen.add(home)
            names = list(getattr(sys.modules.get(home), "__dict__", {}).items())
            self._texts.update({held: held for name, held in names if type(held) is str and name.isupper()})

    def _build(self, name: str, arguments: list[Any]) -> Any:
        if self._damaged and name in builders_that_take_failures:
            self._sound_arguments[len(self._objects[""])] = [type(each) is not Failed for each in arguments]
        elif self._damaged:
            for argument in arguments:
                if type(argument) is Failed:
                    return None if name == optional.__name__ else argument
        try:
            return self._builder(name)(*arguments)
        except STOPS:
            raise
        except BaseException as error:
            self._damaged = True
            return Failed.by(error)

    def _spread_failures(self, pages: list[Data], links: list[Link], objects: list[Any]) -> None:
        """In a cycle, an object can take hold of one that fails afterwards."""
        stack: list[int | None] = []
        edges: list[tuple[Any, int]] = []
        made = 0
        for entry in self._instructions(pages, links):
            if type(entry) is not tuple:
                stack.append(None)
                continue
            operation, count, detail = entry
            held = stack[len(stack) - count :]
            del stack[len(stack) - count :]
            if operation == LINK:
                stack.append(None if detail[0] else detail[1])
            elif operation == SPLIT:
                made += detail
            elif operation in (MAKE, FAIL):
                stack.append(made)
                made += 1
            if operation == MAKE and made - 1 in self._sound_arguments:
                held = list(compress(held, self._sound_arguments[made - 1]))
            if operation in (MAKE, STEP) and detail != optional.__name__:
                edges += [(stack[-1], number) for number in held if number is not None]
        failed = {number: item.reason for number, item in enumerate(objects) if type(item) is Failed}
        spread(failed, list(failed), edges)
        for number, reason in failed.items():
            objects[number] = Failed(reason)
