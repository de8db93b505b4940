"""Types of the standard library that pickle refuses, or copies when it shouldn't."""

from __future__ import annotations

import _thread
import collections
import contextvars
import functools
import gc
import itertools
import pathlib
import re
import struct
import sys
import threading
import types
import weakref
from typing import Any

from fabric_kernel.agent.state.context import Loading, Saving
from fabric_kernel.agent.state.kinds import references
from fabric_kernel.agent.state.kinds.code import local_filename, portable_filename
from fabric_kernel.agent.state.kinds.containers import pairs
from fabric_kernel.agent.state.kinds.instances import add_attributes, attribute_steps, new_instance, set_slot
from fabric_kernel.agent.state.recipes import (
    Items,
    Recipe,
    Unmovable,
    attribute,
    builder,
    call,
    call_method,
    kind_name,
    reducer,
    set_attribute,
)

# A copy of any of these would look alive, and not be.
TIED_TO_PROCESS = {
    "builtins.generator": "a generator, whose place in its code can't be saved",
    "builtins.coroutine": "a coroutine, whose place in its code can't be saved",
    "builtins.async_generator": "an asynchronous generator, whose place in its code can't be saved",
    "builtins.frame": "a stack frame",
    "threading.Thread": "a thread, which belongs to its process",
    "_socket.socket": "a socket, which belongs to its machine",
    "subprocess.Popen": "a child process, which belongs to its machine",
    "multiprocessing.BaseProcess": "a child process, which belongs to its machine",
    "multiprocessing.Pool": "a pool of workers, which belong to their machine",
    "multiprocessing._ConnectionBase": "a pipe to another process",
    "multiprocessing.SharedMemory": "shared memory, which belongs to its machine",
    "concurrent.Executor": "a pool of workers, which belong to their process",
    "asyncio.AbstractEventLoop": "an event loop, which belongs to its process",
    "_asyncio.Future": "an asyncio task or future, which belongs to its event loop",
    "tempfile.TemporaryDirectory": "a temporary folder, which goes with its process",
    "_ctypes._Pointer": "a pointer into the memory of its process",
    "ctypes.c_void_p": "a pointer into the memory of its process",
    "ctypes.CDLL": "a C library loaded into its process",
}


@reducer(*TIED_TO_PROCESS, subclasses=True)
def _refuse(saving: Saving, value: Any) -> Recipe:
    raise Unmovable(
        next(filter(None, (TIED_TO_PROCESS.get(kind_name(base)) for base in type(value).__mro__)))
    )


@builder
def new_lock(is_reentrant: bool, times_held: int) -> Any:
    lock = threading.RLock() if is_reentrant else threading.Lock()
    for _ in range(times_held):
        lock.acquire()
    return lock


@reducer("_thread.lock")
def _lock(saving: Saving, lock: _thread.LockType) -> Recipe:
    if lock.locked():
        saving.notice("a lock that was held comes back held, though other threads stay behind.")
    return Recipe(new_lock, False, int(lock.locked()))


@reducer("_thread.RLock")
def _reentrant_lock(saving: Saving, lock: Any) -> Recipe:
    count = re.search(r"count=(\d+)", repr(lock))
    return Recipe(new_lock, True, int(count[1]) if count and lock._is_owned() else 0)


@reducer("threading.Condition")
def _condition(saving: Saving, condition: Any) -> Recipe:
    return Recipe(call, threading.Condition, condition._lock)


@reducer("_thread._local", subclasses=True)
def _local(saving: Saving, local: Any) -> Recipe:
    steps = [(set_attribute, *item) for item in vars(local).items()]
    return Recipe(new_instance, type(local), threading.local, steps=steps)


@reducer("queue.Queue", subclasses=True)
def _queue(saving: Saving, queue: Any) -> Recipe | None:
    if type(queue).__module__ != "queue":
        return None
    steps = [(add_attributes, "queue", queue.queue, "unfinished_tasks", queue.unfinished_tasks)]
    return Recipe(call, type(queue), queue.maxsize, steps=steps)


@reducer("_queue.SimpleQueue")
def _simple_queue(saving: Saving, queue: Any) -> Recipe:
    held = [part for part in gc.get_referents(queue) if part is not type(queue)]
    items = held if sys.version_info >= (3, 13) else held[0]
    waiting = items[len(items) - queue.qsize() :]
    return Recipe(call, type(queue), steps=[(call_method, "put", item) for item in waiting])


@reducer("functools.KeyWrapper")
def _sort_key(saving: Saving, key: Any) -> Recipe:
    compare = next(held for held in gc.get_referents(key) if held is not type(key))
    recipe = Recipe(call, functools.cmp_to_key, compare)
    return recipe if key.obj is None else Recipe(call, recipe, key.obj)


@reducer("random.SystemRandom")
def _stateless(saving: Saving, value: Any) -> Recipe:
    return Recipe(call, type(value))


@reducer("json.JSONDecoder", subclasses=True)
def _decoder(saving: Saving, decoder: Any) -> Recipe:
    kept = itertools.chain(*(item for item in vars(decoder).items() if item[0] != "scan_once"))
    return Recipe(new_instance, type(decoder), steps=[(add_attributes, *kept), (start_decoder,)])


@builder
def start_decoder(decoder: Any) -> None:
    decoder.scan_once = sys.modules["json.scanner"].make_scanner(decoder)


@reducer("_contextvars.ContextVar")
def _context_variable(saving: Saving, variable: contextvars.ContextVar[Any]) -> Recipe:
    try:
        default = [contextvars.Context().run(variable.get)]
    except LookupError:
        default = []
    steps = [(call_method, "set", variable.get())] if variable in contextvars.copy_context() else []
    return Recipe(new_context_variable, variable.name, *default, steps=steps)


@builder
def new_context_variable(name: str, *default: Any) -> contextvars.ContextVar[Any]:
    return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)


@reducer("pathlib.PosixPath", "pathlib.PurePosixPath")
def _path(saving: Saving, path: pathlib.PurePath) -> Recipe:
    # As one text, so that a path in the workspace is seen to be one.
    return Recipe(call, type(path), str(path))


@reducer("re.Pattern")
def _pattern(saving: Saving, pattern: re.Pattern[Any]) -> Recipe:
    return Recipe(call, re.compile, pattern.pattern, pattern.flags, keeps_identity=False)


@reducer("re.Match")
def _match(saving: Saving, match: re.Match[Any]) -> Recipe:
    for start in (match.pos, match.start()):
        for method in ("match", "fullmatch", "search"):
            twin = getattr(match.re, method)(match.string, start, match.endpos)
            if twin and twin.regs == match.regs:
                return Recipe(call_method, match.re, method, match.string, start, match.endpos)
    raise Unmovable("a match that its pattern doesn't find again")


@reducer("_struct.Struct")
def _struct(saving: Saving, layout: struct.Struct) -> Recipe:
    return Recipe(call, struct.Struct, layout.format)


@reducer("itertools.count")
def _count(saving: Saving, counter: Any) -> Recipe | None:
    # Python 3.14 pickles nothing of itertools.
    if numbers := re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(counter)):
        return Recipe(call, itertools.count, int(numbers[1]), int(numbers[2] or 1))
    return None


@reducer("collections.Counter", "collections.OrderedDict", "collections.defaultdict", subclasses=True)
def _mapping(saving: Saving, mapping: Any) -> Recipe | None:
    """Pickle would call a subclass's constructor, and with no arguments."""
    kind = type(mapping)
    own = kind.__mro__[: next(n for n, base in enumerate(kind.__mro__) if base.__module__ == "collections")]
    if any(f"__{hook}__" in vars(base) for base in own for hook in ("reduce", "reduce_ex", "setstate")):
        return None
    steps = attribute_steps(saving, mapping)
    if isinstance(mapping, collections.OrderedDict):
        columns = list(collections.OrderedDict.keys(mapping)), list(collections.OrderedDict.values(mapping))
        return Recipe(
            new_instance, kind, collections.OrderedDict, steps=[*steps, Items("ordered", columns, True)]
        )
    if isinstance(mapping, collections.defaultdict):
        steps.append((set_slot, "default_factory", mapping.default_factory))
    return Recipe(new_instance, kind, dict, steps=[*steps, pairs("dict", mapping)])


@builder
def dead_reference() -> Any:
    return weakref.ref(set())


@reducer("weakref.ReferenceType", "builtins.weakref", "weakref.WeakMethod")
def _weak_reference(saving: Saving, reference: Any) -> Recipe:
    target = reference()
    if target is None:
        return Recipe(dead_reference)
    return Recipe(call, weakref.WeakMethod if type(reference) is weakref.WeakMethod else weakref.ref, target)


@reducer("weakref.ProxyType", "weakref.CallableProxyType", "builtins.weakproxy", "builtins.weakcallableproxy")
def _weak_proxy(saving: Saving, proxy: Any) -> Recipe:
    return Recipe(call, weakref.proxy, proxy.__repr__.__self__)


@reducer("weakref.WeakValueDictionary", "weakref.WeakKeyDictionary")
def _weak_mapping(saving: Saving, mapping: Any) -> Recipe:
    entries = list(mapping.items())
    columns = [key for key, _ in entries], [value for _, value in entries]
    return Recipe(call, type(mapping), steps=[Items("setitem", columns)])


@builder
def new_traceback(loading: Loading, *places: Any) -> types.TracebackType | None:
    """Has the files, functions and lines of the original, in frames without its variables."""
    traceback = None
    for filename, name, line in reversed(list(zip(places[::3], places[1::3], places[2::3], strict=True))):
        code = compile("here()", local_filename(loading, filename), "eval").replace(
            co_name=name, co_firstlineno=line
        )
        traceback = types.TracebackType(traceback, eval(code, {"here": sys._getframe}), -1, line)
    return traceback


@reducer("builtins.traceback")
def _traceback(saving: Saving, traceback: types.TracebackType | None) -> Recipe:
    places: list[Any] = []
    while traceback:
        code = traceback.tb_frame.f_code
        places += (portable_filename(code.co_filename), code.co_name, traceback.tb_lineno or 1)
        traceback = traceback.tb_next
    return Recipe(new_traceback, *places)


@reducer("decimal.Context")
def _decimal_context(saving: Saving, context: Any) -> Recipe | None:
    current = sys.modules["decimal"].getcontext
    return Recipe(call, current) if context is current() else None


@reducer("builtins.builtin_function_or_method")
def _builtin(saving: Saving, function: Any) -> Recipe | None:
    owner = function.__self__
    if isinstance(owner, types.ModuleType) and not references.name_of(function):
        return references.by_replaced_name(saving, function)
    if owner is not None and not isinstance(owner, types.ModuleType) and hasattr(owner, function.__name__):
        return Recipe(attribute, owner, function.__name__, keeps_identity=False)
    return None


@reducer("logging.Handler", subclasses=True)
def _handler(saving: Saving, handler: Any) -> Recipe:
    steps = [(start_handler,), *attribute_steps(saving, handler)]
    return Recipe(new_instance, type(handler), steps=steps)


@builder
def start_handler(handler: Any) -> None:
    sys.modules["logging"].Handler.__init__(handler)


@builder
def complete_parser(part: Any) -> None:
    """Adds the attributes that this Python's argparse has, and the other's hadn't."""
    argparse = sys.modules["argparse"]
    fresh = argparse.Action([], "") if isinstance(part, argparse.Action) else argparse.ArgumentParser()
    for name, default in vars(fresh).items():
        vars(part).setdefault(name, default)


@reducer("argparse.Action", "argparse.ArgumentParser", subclasses=True)
def _parser(saving: Saving, part: Any) -> Recipe:
    kept = (item for item in vars(part).items() if item[0] != "_cached_formatter")
    return Recipe(
        new_instance, type(part), steps=[(add_attributes, *itertools.chain(*kept)), (complete_parser,)]
    )


@reducer("builtins.getset_descriptor", "builtins.member_descriptor")
def _descriptor(saving: Saving, descriptor: Any) -> Recipe:
    return Recipe(attribute, descriptor.__objclass__, descriptor.__name__, keeps_identity=False)
