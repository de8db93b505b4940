"""Runs again the statements that made the variables which a load could not bring."""

from __future__ import annotations

import builtins
import types

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.requests import shell as shell_requests
from fabric_kernel.common.shell.context import Context
from fabric_kernel.common.state.fingerprints import fingerprint
from fabric_kernel.common.state.recipes import explain
from fabric_kernel.common.state.session import Session, session_of
from fabric_kernel.common.state.statements import Statement


class _Refused(Exception):
    """Says why a variable is not made again."""


@shell_requests.rebuild.handler
def rebuild(context: Context, names: list[str], dry_run: bool) -> shell_requests.Rebuilt:
    session, namespace = session_of(context.shell), context.shell.user_ns
    for name in names:
        if name not in namespace and name not in session.lost and not session.statements.making(name):
            raise AgentError(
                f"No variable called {name!r} was lost. `%fabric rebuild --dry-run` lists them.", "not-found"
            )
    plans: dict[str, set[int]] = {}
    refused: dict[str, str] = {}
    for name in names or [name for name in session.lost if name not in namespace]:
        try:
            if name in namespace:
                raise _Refused("it exists; `del` it first")
            planner = _Planner(session)
            planner.add(name)
            plans |= dict.fromkeys(planner.names, planner.numbers)
        except _Refused as refusal:
            refused[name] = str(refusal)
    shown = []
    for number in sorted(set().union(*plans.values())):
        if not (waiting := [name for name, numbers in plans.items() if number in numbers]):
            continue
        statement = session.statements[number]
        shown.append(statement)
        if not dry_run and (error := _run(context, statement, set(plans))):
            for name in waiting:
                del plans[name]
                namespace.pop(name, None)
                refused[name] = f"its statement raised {error}"
    if not dry_run:
        session.bindings.start_over()
    return {
        "rebuilt": sorted(plans),
        "refused": refused,
        "statements": [{"cell": each.cell, "source": each.text} for each in shown],
        "notices": [notice for name in sorted(plans) for notice in _later_uses(session, name)],
    }


class _Planner:
    """Finds the statements for one variable, and for the lost ones that it was made from."""

    def __init__(self, session: Session) -> None:
        self._session, self._log, self._namespace = session, session.statements, session.shell.user_ns
        self.names: set[str] = set()
        self.numbers: set[int] = set()

    def add(self, name: str) -> None:
        if name not in self.names:
            self.names.add(name)
            self._add_making(name, None)

    def _add_making(self, name: str, end: int | None) -> None:
        if not (numbers := self._log.making(name, end)):
            raise _Refused(f"no statement of this notebook is known to have made {name}")
        for number in numbers:
            statement = self._log[number]
            if statement.text.startswith("del "):
                raise _Refused(f"{name} was deleted{_in_cell(statement)}")
            if not statement.text:
                raise _Refused(
                    f"what made {name}{_in_cell(statement)} is a loop, is very long or holds a secret"
                )
            if number not in self.numbers:
                self.numbers.add(number)
                for read in statement.reads:
                    self._check_input(read, number)

    def _check_input(self, name: str, number: int) -> None:
        statement, later = self._log[number], self._log.assigned_after(name, number)
        if name in self.names or (name not in self._namespace and name in self._session.lost):
            self._add_making(name, number)
            self.add(name)
        elif name not in self._namespace:
            if not hasattr(builtins, name):
                raise _Refused(f"its input {name} no longer exists")
        elif not isinstance(value := self._namespace[name], types.ModuleType):
            checksum, is_whole = statement.inputs.get(name, (None, False))
            if checksum is not None and checksum != fingerprint(value, self._session.workspace)[0]:
                raise _Refused(f"its input {name} has changed since{_in_cell(later)}")
            if later and not is_whole and not later.text.startswith(("import ", "from ")):
                raise _Refused(f"its input {name} was assigned again{_in_cell(later)}")


def _in_cell(statement: Statement | None) -> str:
    return f" in cell {statement.cell}" if statement and statement.cell else ""


def _run(context: Context, statement: Statement, wanted: set[str]) -> str | None:
    """Returns the error, if any. Other names that the statement binds keep their present values."""
    shell, namespace = context.shell, context.shell.user_ns
    others = [name for name in statement.binds if name not in wanted]
    kept = {name: namespace[name] for name in others if name in namespace}
    try:
        filename = shell.compile.cache(statement.text)
        exec(shell.compile(shell.compile.ast_parse(statement.text, filename), filename, "exec"), namespace)
    except Exception as error:
        return explain(error)
    finally:
        for name in others:
            namespace.pop(name, None)
        namespace.update(kept)
    origin = (statement.cell, statement.text)
    session_of(shell).origins.update(dict.fromkeys(wanted.intersection(statement.binds), origin))
    return None


def _later_uses(session: Session, name: str) -> list[str]:
    """An iterator starts again, and a writer has written nothing, which the user may not expect."""
    later = list(session.statements)[session.statements.making(name)[0] + 1 :]
    methods = [
        method for each in later if not each.builds(name) for owner, method in each.calls if owner == name
    ]
    if methods:
        return [
            f"{name} is as it was first made: later calls, such as {name}.{methods[0]}(), were not repeated."
        ]
    if hasattr(type(session.shell.user_ns.get(name)), "__next__"):
        return [f"{name} starts again from its first item."]
    return []
