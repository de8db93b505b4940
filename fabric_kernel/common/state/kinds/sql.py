"""SQLAlchemy's engines and DuckDB's relations, which stand on a connection."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from fabric_kernel.common.state.context import Saving
from fabric_kernel.common.state.recipes import Recipe, Unmovable, builder, call_method, reducer


@builder
def new_engine(
    url: Any, pool: type, echo: Any, options: dict[str, Any], arguments: dict[str, Any], connection: Any
) -> Any:
    import sqlalchemy

    how = {"connect_args": arguments} if connection is None else {"creator": lambda: connection}
    pool = pool if connection is None else sqlalchemy.StaticPool
    return sqlalchemy.create_engine(url, poolclass=pool, echo=echo, execution_options=options, **how)


@reducer("sqlalchemy.Engine")
def _engine(saving: Saving, engine: Any) -> Recipe:
    """A new engine opens its own connections. Only a database in memory is its connection."""
    saving.modules.update({"sqlalchemy", engine.dialect.loaded_dbapi.__name__})
    pool, connection = engine.pool, None
    made_with = inspect.getclosurevars(pool._creator).nonlocals
    if engine.dialect.name == "sqlite" and engine.url.database in (None, "", ":memory:"):
        record = (
            vars(pool).get("connection") or getattr(getattr(pool, "_conn", None), "current", lambda: None)()
        )
        connection = getattr(record, "dbapi_connection", None) or made_with.get("connection")
    if connection is None and "cparams" not in made_with:
        raise Unmovable("an engine that connects through a function of its own")
    listeners = [each for event in ("connect", "checkout") for each in getattr(pool.dispatch, event)]
    if engine._has_events or any(getattr(each, "__module__", "") == "__main__" for each in listeners):
        saving.notice("the engine comes back without its event listeners.")
    options, arguments = dict(engine.get_execution_options()), dict(made_with.get("cparams", {}))
    if isolation := engine.dialect._on_connect_isolation_level:
        options.setdefault("isolation_level", isolation)
    return Recipe(new_engine, engine.url, type(pool), engine.echo, options, arguments, connection)


@reducer("_duckdb.DuckDBPyRelation", "duckdb.DuckDBPyRelation")
def _relation(saving: Saving, relation: Any) -> Recipe:
    """A relation doesn't tell its connection, so this moves only where just one can be meant."""
    duckdb = sys.modules["duckdb"]
    connections = {
        id(held): held for held in saving.shell.user_ns.values() if type(held) is duckdb.DuckDBPyConnection
    }
    if any(
        f"duckdb.{name}" in text
        for _, text in saving.session.sources
        for name in ("sql", "read", "from", "query", "table")
    ):
        connections[id(duckdb.default_connection())] = duckdb.default_connection()
    query = relation.sql_query()
    if len(connections) == 1 and query.lstrip("( ").upper().startswith(("SELECT", "WITH", "FROM")):
        (connection,) = connections.values()
        try:
            with connection.cursor() as cursor:
                # A cursor of its own sees no frame and no temporary table, just as the next process won't.
                if cursor.sql(query).types == relation.types:
                    return Recipe(call_method, connection, "sql", query)
        except duckdb.Error:
            pass  # The error below says so.
    raise Unmovable("a DuckDB relation over data or a connection that its query doesn't name")
