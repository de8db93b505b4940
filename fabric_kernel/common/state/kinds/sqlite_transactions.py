"""An open transaction on a SQLite database in memory: it comes back open, and `rollback` still undoes it."""

from __future__ import annotations

import contextlib
import tempfile
from typing import Any

from fabric_kernel.common.state.context import Loading
from fabric_kernel.common.state.recipes import builder
from fabric_kernel.common.state.storage import Data

_DEFINITIONS = "select type, name, sql from {}.sqlite_master where name not like 'sqlite_%' order by rowid"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def in_schema(kind: str, definition: str, schema: str) -> str:
    """A `create` statement from `sqlite_master`, aimed at this schema."""
    before, word, after = definition.partition(f"{kind.upper()} ")
    return f"{before}{word}{quoted(schema)}.{after}"


@builder
def redo_transaction(loading: Loading, connection: Any, schema: str, image: Data) -> None:
    """Within a transaction, turn the committed content of `schema` into that of `image`."""
    import sqlite3

    cursor, text_factory = sqlite3.Cursor(connection), connection.text_factory
    with tempfile.NamedTemporaryFile() as file:
        file.write(loading.fetcher.read(image))
        file.flush()
        with contextlib.closing(sqlite3.connect(file.name)) as source:
            try:
                connection.text_factory = str
                if not connection.in_transaction:
                    cursor.execute("begin")
                cursor.execute("pragma defer_foreign_keys = on")
                _copy_schema(source, cursor, schema)
                cursor.execute("pragma defer_foreign_keys = off")
            finally:
                connection.text_factory = text_factory


def _copy_schema(source: Any, cursor: Any, schema: str) -> None:
    prefix = quoted(schema)
    wanted = source.execute(_DEFINITIONS.format("main")).fetchall()

    def present() -> list[Any]:
        return cursor.execute(_DEFINITIONS.format(prefix)).fetchall()

    def create(kinds: set[str]) -> None:
        for kind, name, sql in wanted:
            # A virtual table makes tables of its own.
            if kind in kinds and (kind, name) not in [row[:2] for row in present()]:
                cursor.execute(in_schema(kind, sql, schema))

    for kind, name, sql in present():
        if kind == "trigger" or (kind, name, sql) not in wanted:  # Copying rows must fire no trigger.
            cursor.execute(f"drop {kind} if exists {prefix}.{quoted(name)}")
    create({"table"})
    tables = [name for kind, name, sql in wanted if kind == "table" and not sql.startswith("CREATE VIRTUAL")]
    for table in tables:
        cursor.execute(f"delete from {prefix}.{quoted(table)}")
    for table in tables:
        _copy_rows(source, cursor, prefix, quoted(table))
    if any("AUTOINCREMENT" in sql.upper() for _, _, sql in wanted):
        with contextlib.suppress(source.OperationalError):  # The word may be in a name or a comment.
            cursor.execute(f"delete from {prefix}.sqlite_sequence")
            _copy_rows(source, cursor, prefix, "sqlite_sequence")
    create({"index", "view", "trigger"})
    if (version := source.execute("pragma user_version").fetchone()[0]) or wanted:
        cursor.execute(f"pragma {prefix}.user_version = {version}")


def _copy_rows(source: Any, cursor: Any, prefix: str, table: str) -> None:
    columns = [quoted(row[1]) for row in source.execute(f"pragma table_xinfo({table})") if not row[6]]
    with contextlib.suppress(source.OperationalError):  # A table may be WITHOUT ROWID.
        source.execute(f"select _rowid_ from {table} limit 0")
        columns.insert(0, "_rowid_")
    names, marks = ", ".join(columns), ", ".join("?" * len(columns))
    rows = source.execute(f"select {names} from {table}")
    cursor.executemany(f"insert into {prefix}.{table} ({names}) values ({marks})", rows)
