"""DuckDB: a database in memory is copied, and one in a file is opened again."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from fabric_kernel.common import fork
from fabric_kernel.common.state import unnoticed
from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.databases import warn_of_functions
from fabric_kernel.common.state.kinds.sqlite_transactions import quoted
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call_method, reducer

_BEGINS = re.compile(r"\bbegin\b|start\s+transaction", re.IGNORECASE)
# In an order that drops nothing before what depends on it.
_DROPPED = {"view": "view", "table": "table", "macro": "function", "sequence": "sequence", "type": "type"}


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


@builder
def begin_empty_duckdb(connection: Any) -> None:
    """Open a transaction and drop everything in it, so that an import can bring the uncommitted content."""
    connection.begin()
    own = "where not internal and database_name = current_database()"
    for kind, catalog in _DROPPED.items():
        where = own.replace("not internal", "true") if kind == "sequence" else own
        query = (
            f"select schema_name, {catalog}_name from duckdb_{catalog}s() {where} order by {catalog}_oid desc"
        )
        for schema, name in connection.execute(query).fetchall():
            connection.execute(f"drop {kind} if exists {quoted(schema)}.{quoted(name)} cascade")
    for (schema,) in connection.execute(f"select schema_name from duckdb_schemas() {own}").fetchall():
        connection.execute(f"drop schema {quoted(schema)} cascade")


def _aside(work: Callable[[], Any]) -> Any:
    """A query on the notebook's connection discards its unfetched result, so a copy makes it if it can."""
    return fork.ask_copy(work) if fork.can_fork() and not fork.is_copy else work()


def _is_in_transaction(saving: Saving, connection: Any) -> bool:
    def shares_one_id() -> bool:
        first, second = (connection.execute("select txid_current()").fetchall() for _ in range(2))
        return bool(first == second)

    may_have_begun = any(_BEGINS.search(text) for _, text in saving.session.sources)
    if not fork.can_fork():
        if not may_have_begun:
            return False
        if unnoticed.is_required.get():
            raise Unmovable("a DuckDB connection that may be in a transaction, which autosave can't ask here")
    try:
        return bool(_aside(shares_one_id))
    except (OSError, sys.modules["duckdb"].Error) as error:
        if isinstance(error, OSError) and not may_have_begun:
            return False  # One of DuckDB's own threads held a lock at the moment of the copy.
        raise Unmovable(f"a DuckDB connection whose transaction can't be read ({error})") from None


def _export_duckdb(saving: Saving, execute: Callable[[str], object]) -> tuple[Any, ...]:
    files: list[Any] = []
    with tempfile.TemporaryDirectory() as folder:
        execute(f"export database {_literal(folder)} (format parquet)")
        for name in sorted(os.listdir(folder)):
            with open(os.path.join(folder, name), "rb") as file:
                data = file.read()
            # The import looks beside `load.sql`, so the random folder's name need not be in it.
            files += (
                name,
                saving.store.put(data.replace(folder.encode(), b".") if name == "load.sql" else data),
            )
    return (fill_duckdb, *files)


def _earlier_sharer(saving: Saving, connection: Any, cursor: Any) -> Any:
    """Only connections to the same database see what is attached to it."""
    earlier = saving.memo.setdefault("duckdb", [])
    if earlier:
        try:
            cursor.execute("attach ':memory:' as fabric_probe")
            for other in earlier:
                with other.cursor() as asker:
                    if (
                        other is not connection
                        and ("fabric_probe",) in asker.execute("show databases").fetchall()
                    ):
                        return other
        finally:
            cursor.execute("detach database if exists fabric_probe")
    earlier.append(connection)
    return None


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
        redone: list[Any] = []
        if not path:
            used = cursor.execute(
                "select sum(memory_usage_bytes + temporary_storage_bytes) from duckdb_memory()"
            )
            unnoticed.refuse_large_database(used.fetchall()[0][0])
        if not is_readonly and _is_in_transaction(saving, connection):
            if path:
                raise Unmovable("a DuckDB connection with an open transaction on its file; commit it first")
            uncommitted = _export_duckdb(saving, lambda sql: _aside(lambda: connection.execute(sql) is None))
            redone = [(begin_empty_duckdb,), uncommitted]
        if not path and (sharer := _earlier_sharer(saving, connection, cursor)):
            return Recipe(call_method, sharer, "cursor", steps=redone)
        steps = [] if path else [_export_duckdb(saving, cursor.execute), *redone]
    warn_of_functions(saving)
    if attached or saving.facts.hints.keys() & {".register", " temp ", " temporary "}:
        saving.notice("DuckDB's temporary tables, registered frames and attached databases stay behind.")
    if "duckdb." in saving.facts.hints and not path and connection is duckdb.default_connection():
        return Recipe(default_duckdb_connection, steps=steps)
    return Recipe(duckdb_connection, path and os.path.abspath(path), is_readonly, steps=steps)
