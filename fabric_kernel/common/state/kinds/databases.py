"""SQLite: a database in memory is copied, and one in a file is opened again."""

from __future__ import annotations

import contextlib
import os
import pathlib
import re
import sys
import tempfile
import uuid
from collections.abc import Iterator
from typing import Any

from fabric_kernel.common import fork
from fabric_kernel.common.state import unnoticed
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.instances import attribute_steps
from fabric_kernel.common.state.kinds.sqlite_transactions import in_schema, quoted, redo_transaction
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call_method, reducer, set_attribute
from fabric_kernel.common.state.storage import Data


def warn_of_functions(saving: Saving) -> None:
    if any(hint.startswith(".create_") for hint in saving.facts.hints):
        saving.notice("Python functions registered with a database connection must be registered again.")


def _ask_sqlite(connection: Any, query: str) -> list[Any]:
    cursor = sys.modules["sqlite3"].Cursor(connection)
    usual = connection.text_factory
    try:
        connection.text_factory = str
        return cursor.execute(query).fetchall()
    finally:
        connection.text_factory = usual
        cursor.close()


def _sqlite_image(connection: Any, schema: str) -> bytes:
    pages, page_size = (
        _ask_sqlite(connection, f"pragma {quoted(schema)}.page_{what}")[0][0] for what in ("count", "size")
    )
    if not pages:
        return b""
    unnoticed.refuse_large_database(pages * page_size)
    if hasattr(connection, "serialize"):
        return connection.serialize(name=schema)
    if connection.in_transaction:
        raise Unmovable("a SQLite connection in the middle of a transaction; commit it first")
    with tempfile.NamedTemporaryFile() as file:
        with contextlib.closing(sys.modules["sqlite3"].connect(file.name)) as copy:
            connection.backup(copy, name=schema)
        return file.read()


def _committed_images(saving: Saving, connection: Any, schemas: list[str]) -> list[Data]:
    """Each schema's content after a rollback, which only a copy of this process may make."""

    def roll_back_and_write() -> None:
        _ask_sqlite(connection, "rollback")
        for schema, file in zip(schemas, files, strict=True):
            file.write_bytes(_sqlite_image(connection, schema))

    if not fork.can_fork():
        raise Unmovable("a SQLite connection in the middle of a transaction; commit it first")
    with tempfile.TemporaryDirectory() as folder:
        files = [pathlib.Path(folder, str(number)) for number in range(len(schemas))]
        try:
            fork.ask_copy(roll_back_and_write)
        except OSError as error:
            raise Unmovable(f"a SQLite transaction that can't be read ({error}); commit it first") from None
        return [saving.store.put(file.read_bytes()) for file in files]


def _detected_types(connection: Any) -> int:
    """No attribute tells `detect_types`, but a query shows which converters are used."""
    sqlite3 = sys.modules["sqlite3"]
    usual = dict(sqlite3.converters)
    try:
        sqlite3.converters.update(
            TEXT=lambda _: sqlite3.PARSE_DECLTYPES, FABRIC=lambda _: sqlite3.PARSE_COLNAMES
        )
        # A copy must not lock the database's file, which the kernel may be about to write.
        table = "sqlite_temp_master" if fork.is_copy else "sqlite_master"
        query = f"""select name, 0 as "n [fabric]" from {table} where 0 union all select 0, 0"""
        return sum(map(int, _ask_sqlite(connection, query)[0]))
    finally:
        sqlite3.converters.clear()
        sqlite3.converters.update(usual)


@contextlib.contextmanager
def _trial_write(connection: Any) -> Iterator[str]:
    """Holds the write lock and changes nothing. Gives SQLite's objection, if it has one."""
    if connection.in_transaction:
        yield ""
        return
    try:
        objection = ""
        try:
            _ask_sqlite(connection, "begin")
            _ask_sqlite(connection, "pragma user_version = 0")
        except sys.modules["sqlite3"].OperationalError as error:
            objection = str(error)
        yield objection
    finally:
        connection.rollback()


def _is_readonly(saving: Saving, connection: Any) -> bool:
    if "mode=ro" not in saving.facts.hints:
        return False
    with _trial_write(connection) as objection:
        return "readonly" in objection


def _share_memory(one: Any, other: Any) -> bool:
    if other.in_transaction:
        one, other = other, one
    with _trial_write(other) as before:
        pass
    with _trial_write(one), _trial_write(other) as objection:
        return "locked" in objection and (one.in_transaction or not before)


def _shared_name(saving: Saving, connection: Any) -> str:
    """The URI of a database in memory: the one that a cell or a variable spells out, or else a new one."""
    if "cache=shared" not in saving.facts.hints:
        return ""
    texts = [*saving.shell.history_manager.input_hist_raw, *saving.variables.values()]
    said = "\n".join(text for text in texts if type(text) is str and "cache=shared" in text)
    for uri in dict.fromkeys(re.findall(r"file:[^\s'\"]*cache=shared[^\s'\"]*", said)):
        if uri.startswith("file::memory:?") or re.search(r"[?&]mode=memory(&|$)", uri):
            with contextlib.closing(sys.modules["sqlite3"].connect(uri, uri=True)) as named:
                if _share_memory(connection, named):
                    return uri
    earlier = saving.memo.setdefault("sqlite", {})
    for uri, other in earlier.items():
        if other is connection or _share_memory(connection, other):
            return uri
    earlier[uri := f"file:{uuid.uuid4().hex}?mode=memory&cache=shared"] = connection
    return uri


@builder
def sqlite_connection(
    kind: Any, path: str, detect_types: int = 0, shared_as: str = "", is_readonly: bool = False
) -> Any:
    import sqlite3

    if path and not os.path.exists(path):
        raise Unmovable(f"it is connected to {path}, which is not here")
    connection = sqlite3.Connection.__new__(kind)
    uri = f"{pathlib.Path(path).as_uri()}?mode=ro" if is_readonly else shared_as
    # Whether the original kept to one thread, it doesn't tell.
    sqlite3.Connection.__init__(
        connection,
        uri or path or ":memory:",
        detect_types=detect_types,
        check_same_thread=False,
        uri=bool(uri),
    )
    return connection


@builder
def fill_sqlite(loading: Loading, connection: Any, schema: str, path: str, image: Data) -> None:
    import sqlite3

    if schema not in ("main", "temp"):
        connection.execute("attach ? as ?", (path or ":memory:", schema))
    if not image:
        return
    with tempfile.NamedTemporaryFile() as file:
        file.write(loading.fetcher.read(image))
        file.flush()
        if schema == "main":
            with contextlib.closing(sqlite3.connect(file.name)) as copy:
                copy.backup(connection)
            return
        # `backup` writes to the main schema only.
        connection.execute("attach ? as fabric_copy", (file.name,))
        query = "select type, name, sql from fabric_copy.sqlite_master where name not like 'sqlite_%'"
        for kind, name, definition in sorted(connection.execute(query), key=lambda row: row[0] != "table"):
            connection.execute(in_schema(kind, definition, schema))
            if kind == "table":
                table = quoted(name)
                connection.execute(f"insert into {quoted(schema)}.{table} select * from fabric_copy.{table}")
        connection.commit()
        connection.execute("detach fabric_copy")


@reducer("sqlite3.Connection", subclasses=True)
def _sqlite(saving: Saving, connection: Any) -> Recipe:
    try:
        schemas = _ask_sqlite(connection, "pragma database_list")
    except sys.modules["sqlite3"].ProgrammingError as error:
        if "closed" not in str(error):
            raise
        return Recipe(sqlite_connection, type(connection), "", steps=[(call_method, "close")])
    if connection.in_transaction and any(path for _, _, path in schemas):
        raise Unmovable("a SQLite connection with changes that are not in its file yet; commit them first")
    warn_of_functions(saving)
    path = schemas[0][2]
    shared_as, is_readonly = (
        ("", _is_readonly(saving, connection)) if path else (_shared_name(saving, connection), False)
    )
    in_memory = [schema for _, schema, file in schemas if not file]
    if shared_as and not connection.in_transaction and ("sqlite filled", shared_as) in saving.memo:
        in_memory.remove("main")  # Another connection fills it, and may hold its lock from then on.
    saving.memo["sqlite filled", shared_as] = True
    if connection.in_transaction:
        # Full-text indexes keep new words in memory until a savepoint. A query under way refuses one.
        with contextlib.suppress(sys.modules["sqlite3"].OperationalError):
            _ask_sqlite(connection, "savepoint fabric")
            _ask_sqlite(connection, "release fabric")
    images = {schema: saving.store.put(_sqlite_image(connection, schema)) for schema in in_memory}
    redone = []
    if connection.in_transaction:
        redone = [(redo_transaction, schema, image) for schema, image in images.items()]
        images = dict(zip(in_memory, _committed_images(saving, connection, in_memory), strict=True))
    steps: list[Any] = [(fill_sqlite, schema, file, images.get(schema, b"")) for _, schema, file in schemas]
    if _ask_sqlite(connection, "pragma foreign_keys")[0][0]:
        steps.append((call_method, "execute", "pragma foreign_keys = on"))
    steps += [
        (set_attribute, name, getattr(connection, name))
        for name in ("isolation_level", "row_factory", "text_factory")
    ]
    steps += attribute_steps(saving, connection)
    if isinstance(autocommit := getattr(connection, "autocommit", None), bool):
        steps.append((set_attribute, "autocommit", autocommit))
    # The transaction comes last, since setting `isolation_level` commits.
    return Recipe(
        sqlite_connection,
        type(connection),
        path,
        _detected_types(connection),
        shared_as,
        is_readonly,
        steps=steps + redone,
    )


@builder
def sqlite_cursor(connection: Any) -> Any:
    import sqlite3

    try:
        return connection.cursor()
    except sqlite3.ProgrammingError:
        # The connection is closed, and its cursors are of no more use than this one.
        stand_in = sqlite3.connect(":memory:")
        with contextlib.closing(stand_in):
            return stand_in.cursor()


@reducer("sqlite3.Cursor")
def _sqlite_cursor(saving: Saving, cursor: Any) -> Recipe:
    if cursor.description:
        saving.notice("a cursor comes back without any rows that it had not yet fetched.")
    steps = [(set_attribute, name, getattr(cursor, name)) for name in ("row_factory", "arraysize")]
    return Recipe(sqlite_cursor, cursor.connection, steps=steps)


@builder
def sqlite_row(names: list[str], *values: Any) -> Any:
    import sqlite3

    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        columns = ", ".join(f"null as {quoted(name)}" for name in names)
        return sqlite3.Row(connection.execute(f"select {columns}"), values)


@reducer("sqlite3.Row")
def _sqlite_row(saving: Saving, row: Any) -> Recipe:
    return Recipe(sqlite_row, row.keys(), *row)
