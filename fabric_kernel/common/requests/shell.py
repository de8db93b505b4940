"""Work on the shell that holds the variables, whether a sandbox's kernel or the extension's own."""

from typing import TypedDict

from fabric_kernel.common.requests.declarations import operation


class Surroundings(TypedDict):
    folder: str | None
    """The current folder of cells."""
    values: dict[str, str]


class Parcel(TypedDict):
    """A file that holds one variable as plain data."""

    path: str
    digest: str


class RebuiltStatement(TypedDict):
    cell: int | None
    source: str


class Rebuilt(TypedDict):
    rebuilt: list[str]
    refused: dict[str, str]
    """Why each of the other variables was not made again."""
    statements: list[RebuiltStatement]
    notices: list[str]


@operation("common.shell.questions")
def look_up(*, names: list[str]) -> Surroundings:
    """The current folder, and the text of each of these variables that exists."""


@operation("common.shell.questions")
def background_work() -> int:
    """How many threads and tasks that cells started are still at work."""


@operation("common.shell.reads")
def names_read(*, code: str, also: list[str]) -> list[str]:
    """What `code` reads before it assigns it, `also`, and all that the notebook's code among those reads."""


@operation("common.shell.reads")
def existing(*, names: list[str]) -> list[str]:
    """Those of these names that are variables of the user's."""


@operation("common.shell.reads")
def needed(*, code: str, also: list[str]) -> list[str]:
    """Those of `names_read` that are variables of the user's."""


@operation("common.shell.reads")
def forget(*, names: list[str]) -> None:
    """Delete these variables."""


@operation("common.shell.preload")
def libraries() -> list[str]:
    """The slow libraries in use. Empty once cells have changed `sys.path` or the environment."""


@operation("common.shell.preload")
def import_libraries(*, names: list[str]) -> None:
    """Import these ahead of a load, which will meet and report any failure."""


@operation("common.shell.parcels")
def pack(*, names: list[str]) -> dict[str, Parcel | None]:
    """Write each of these variables to a parcel. One that is not plain data gets none."""


@operation("common.shell.parcels")
def discard() -> None:
    """Delete the parcels that `pack` wrote."""


@operation("common.shell.parcels")
def make_room(*, digests: dict[str, str]) -> dict[str, str]:
    """Where to write each of these parcels that is not here from the last time."""


@operation("common.shell.parcels")
def unpack(*, digests: dict[str, str]) -> None:
    """Assign the variables in the parcels that were written where `make_room` said."""


@operation("common.shell.parcels")
def assign(*, parcels: dict[str, bytes]) -> None:
    """Assign all of these, or none. Bytes can't cross the link, so only the extension's shell takes this."""


@operation("common.shell.rebuild")
def rebuild(*, names: list[str], dry_run: bool) -> Rebuilt:
    """Run again the statements that made these missing variables, or all that the last load lost."""


@operation("common.shell.random_state")
def random_states() -> dict[str, str]:
    """By module, the state of each global random generator that is imported, as JSON."""


@operation("common.shell.random_state")
def set_random_states(*, states: dict[str, str]) -> None:
    """Set these generators, now or when their modules are imported. No code from `states` runs."""


@operation("common.shell.random_state")
def give_random_states() -> dict[str, str]:
    """As `random_states`. Each generator is then seeded from itself, so the taker's draws are its own."""


@operation("common.shell.changes")
def watch_inputs(*, names: list[str]) -> None:
    """Note what these variables hold, for `changed_inputs`."""


@operation("common.shell.changes")
def changed_inputs() -> list[str]:
    """Those of the watched variables whose objects have been changed in place."""
