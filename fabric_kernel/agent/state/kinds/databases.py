"""SQLite and DuckDB: a database in memory is copied, and one in a file is opened again."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from typing import Any

from fabric_kernel.agent.state.context import Loading, Saving
from fabric_kernel.agent.state.recipes import Recipe, Unmovable, builder, call_method, reducer, set_attribute
from fabric_kernel.agent.state.storage import Data


def _warn_of_functions(saving: Saving) -> None:
    if any(hint.startswith(".create_") for hint in saving.facts.hints):
        saving.notice("Python functions registered with a database connection must be registered again.")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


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
    if not _ask_sqlite(connection, f"pragma {_quoted(schema)}.page_count")[0][0]:
        return b""
    if hasattr(connection, "serialize"):
        return connection.serialize(name=schema)
    if connection.in_transaction:
        raise Unmovable("a SQLite connection in the middle of a transaction; commit it first")
    with tempfile.NamedTemporaryFile() as file:
        with contextlib.closing(sys.modules["sqlite3"].connect(file.name)) as copy:
            connection.backup(copy, name=schema)
        return file.read()


@builder
def sqlite_connection(kind: Any, path: str) -> Any:
    import sqlite3

    if path and not os.path.exists(path):
        raise Unmovable(f"it is connected to {path}, which is not here")
    connection = sqlite3.Connection.__new__(kind)
    # Whether the original kept to one thread, or detected types, it doesn't tell.
    sqlite3.Connection.__init__(connection, path or ":memory:", check_same_thread=False)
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
            before, word, after = definition.partition(f"{kind.upper()} ")
            connection.execute(f"{before}{word}{_quoted(schema)}.{after}")
            if kind == "table":
                table = _quoted(name)
                connection.execute(f"insert into {_quoted(schema)}.{table} select * from fabric_copy.{table}")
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
    if connection.in_transaction:
        if any(path for _, _, path in schemas):
            raise Unmovable(
                "a SQLite connection with changes that are not in its file yet; commit them first"
            )
        saving.notice("the changes of an open transaction come back committed.")
    _warn_of_functions(saving)
    steps: list[Any] = [
        (fill_sqlite, schema, path, b"" if path else saving.store.put(_sqlite_image(connection, schema)))
        for _, schema, path in schemas
    ]
    if _ask_sqlite(connection, "pragma foreign_keys")[0][0]:
        steps.append((call_method, "execute", "pragma foreign_keys = on"))
    steps += [
        (set_attribute, name, getattr(connection, name))
        for name in ("isolation_level", "row_factory", "text_factory")
    ]
    return Recipe(sqlite_connection, type(connection), schemas[0][2], steps=steps)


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
        columns = ", ".join(f"null as {_quoted(name)}" for name in names)
        return sqlite3.Row(connection.execute(f"select {columns}"), values)


@reducer("sqlite3.Row")
def _sqlite_row(saving: Saving, row: Any) -> Recipe:
    return Recipe(sqlite_row, row.keys(), *row)


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@builder
def duckdb_connection(path: str | None, is_readonly: bool) -> Any:
    import duckdb

    if path and not os.path.exists(path):
        raise Unmovable(f"it is connected to {path}, which is not here")
    return duckdb.connect(path or ":memory:", read_only=is_readonly)


@builder
def default_duckdb_connection() -> Any:
    import duckdb

    duckdb.set_default_connection(connection := duckdb.connect())
    return connection


@builder
def fill_duckdb(loading: Loading, connection: Any, *names_and_data: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in zip(names_and_data[::2], names_and_data[1::2], strict=True):
            with open(os.path.join(folder, os.path.basename(name)), "wb") as file:
                file.write(loading.fetcher.read(data))
        connection.execute(f"import database {_literal(folder)}")


def _export_duckdb(saving: Saving, cursor: Any) -> tuple[Any, ...]:
    files: list[Any] = []
    with tempfile.TemporaryDirectory() as folder:
        cursor.execute(f"export database {_literal(folder)} (format parquet)")
        for name in sorted(os.listdir(folder)):
            with open(os.path.join(folder, name), "rb") as file:
                data = file.read()
            # The import looks beside `load.sql`, so the random folder's name need not be in it.
            files += (
                name,
                saving.store.put(data.replace(folder.encode(), b".") if name == "load.sql" else data),
            )
    return (fill_duckdb, *files)


@reducer("_duckdb.DuckDBPyConnection", "duckdb.DuckDBPyConnection")
def _duckdb(saving: Saving, connection: Any) -> Recipe:
    duckdb = sys.modules["duckdb"]
    saving.modules.add("duckdb")
    try:
        # A query on the connection itself would discard a result that the notebook has yet to fetch.
        cursor = connection.cursor()
    except duckdb.ConnectionException:
        return Recipe(duckdb_connection, None, False, steps=[(call_method, "close")])
    with cursor:
        query = "select path, readonly from duckdb_databases() where not internal order by database_oid"
        (path, is_readonly), *attached = cursor.execute(query).fetchall()
        steps = [] if path else [_export_duckdb(saving, cursor)]
    _warn_of_functions(saving)
    if attached or saving.facts.hints.keys() & {".register", " temp ", " temporary "}:
        saving.notice("DuckDB's temporary tables, registered frames and attached databases stay behind.")
    if "duckdb." in saving.facts.hints and not path and connection is duckdb.default_connection():
        return Recipe(default_duckdb_connection, steps=steps)
    return Recipe(duckdb_connection, path and os.path.abspath(path), is_readonly, steps=steps)
