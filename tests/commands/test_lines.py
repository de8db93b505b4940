"""Finding `%fabric` lines in a cell, and reading them."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_kernel.commands.cells import Burst, Code, Line, split_cell
from fabric_kernel.commands.expansion import expand_shell, expand_word
from fabric_kernel.commands.runner import read_line
from fabric_kernel.commands.spec import Call
from fabric_kernel.commands.table import COMMANDS
from fabric_kernel.config.options import make_target
from fabric_kernel.errors import UsageError

SEEDED = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("cell", "pieces"),
    [
        ("%fabric", [Line("")]),
        ("a = 1\n%fabric use x\n\nb", [Code("a = 1\n"), Line("use x"), Code("\nb", 3)]),
        ("\ufeff%fabric sync\r\n# done\r\n", [Line("sync")]),
        ("  a\n  %fabric sync\n  b", [Code("a\n"), Line("sync"), Code("b", 3)]),
        ("%fabric use x \\\n  --new", [Line("use x    --new")]),
        ("!echo it's\n%fabric sync", [Code("!echo it's\n"), Line("sync")]),
        ("x = !echo (\n%fabric sync", [Code("x = !echo (\n"), Line("sync")]),
        ("x = '#'  # it's (\n%fabric sync", [Code("x = '#'  # it's (\n"), Line("sync")]),
        ("x = '''a''''b'\n%fabric sync", [Code("x = '''a''''b'\n"), Line("sync")]),
        ("if a:\n    b\n%fabric sync\nc", [Code("if a:\n    b\n"), Line("sync"), Code("c", 4)]),
        ("\n%%fabric e2b -o y\ny = 1", [Burst("e2b -o y", "y = 1")]),
    ],
)
def test_commands_between_lines_of_python(cell, pieces):
    assert split_cell(cell) == pieces


@pytest.mark.parametrize(
    "cell",
    [
        "# %fabric stop",
        "'%fabric stop'",
        'x = """\n%fabric stop\n"""',
        "x = f'''{1}\\'''\n%fabric stop\n'''",
        "x = 'a\\\n%fabric stop'",
        "x = (7\n%fabric\n)",
        "x = 7 \\\n%fabric",
        "%fabricate",
        "%%writefile a.py\n%fabric stop",
        "!echo a \\\n%fabric stop",
        "print('a: %fabric stop')",
        "x = 1  # a\x0c\u2028%fabric stop",
    ],
)
def test_text_is_never_a_command(cell):
    assert split_cell(cell) == [Code(cell)]


@pytest.mark.parametrize(
    "cell",
    [
        "if False:\n    %fabric stop",
        "def f():\n\t%fabric stop",
        "if False: %fabric stop",
        "if False:\n%fabric stop",
        "def f():\n    a\n%fabric stop\n\n    b",
        "try:\n    a\n%fabric stop\nfinally:\n    b",
    ],
)
def test_a_command_in_a_block_is_refused(cell):
    with pytest.raises(UsageError, match=r"Line \d: %fabric runs only at the top level"):
        split_cell(cell)


def read(line):
    read_line(Line(line), call := Call(None))
    return {name: values[-1] for name, values in call.values.items()}, call.options


def test_words_flags_and_comments():
    assert read("""snapshot "it's 名前" --json  # why""") == ({"name": "it's 名前", "json": "true"}, [])
    assert read("handoff?") == ({"command": "handoff"}, [])
    assert read("upload -- --odd a#b") == ({"src": "--odd", "dest": "a#b"}, [])
    assert read("exec --json ls -l 'a  b' # c")[0] == {"json": "true", "command": "ls -l 'a  b' # c"}
    assert read("exec ls --json")[0] == {"json": "true", "command": "ls"}
    assert read("exec -- npm ls --json")[0] == {"command": "npm ls --json"}
    assert read("exec echo ' --json'")[0] == {"command": "echo ' --json'"}
    assert read("use --cpus=2 docker --env 'A=b c' --ssh-config x") == (
        {"target": "docker"},
        [("cpus", "2"), ("env", "A=b c"), ("ssh_config", "x")],
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("handof x", "no command 'handof'. Did you mean 'handoff'"),
        ("handoff x --stirct", "no option '--stirct'. Did you mean '--strict'"),
        ("snapshot --image x", "snapshot has no option '--image'"),
        ("use x --image", "--image needs a value"),
        ("use x --image --new", "--image needs a value"),
        ("use x --new=no", "takes no value"),
        ("restore", "NAME is missing"),
        ("restore ''", "NAME is empty"),
        ("snapshot two words", "Put quotes around"),
        ("doctor", "Run `fabric doctor` there"),
        ("undo 2", "Did you mean `--to 2`"),
        ("slurm://login", "is a target, not a command"),
        ("e2b", "is a target, not a command"),
        ("handoff —dry-run local", "two plain hyphens"),
        ("handoff local network=false", "write --network"),
        ("handoff ssh lab", "write ssh://lab"),
        ("use x --env A=1 B=2", "--env takes one word"),
        ("use x -e A=1", "Did you mean '--env'"),
        ("handoff --provider e2b", "Give the value alone"),
        ("snapshot it's", "quote is not closed"),
        ("exec " + "x" * 200_000, "100,000 characters at most"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_names_its_fault(line, message):
    with pytest.raises(UsageError, match=message):
        read(line)


def test_a_command_with_two_percent_signs_and_a_misspelt_scheme_get_their_fix(folder):
    with pytest.raises(UsageError, match="one percent sign: `%fabric restore clean`"):
        read_line(Burst("restore clean", ""), Call(None))
    for typed, meant in [("shh://lab", "ssh://lab"), ("slrum://login", "slurm://login")]:
        with pytest.raises(UsageError, match=f"Write {meant}"):
            make_target(typed, [], folder)


FRAGMENTS = ["%fabric ", "%%fabric ", "\n", "\r\n", " ", "\\", "'", '"', "'''", "#", "(", ")", "--", "=", ":"]
TEXT = st.lists(st.sampled_from([*FRAGMENTS, *COMMANDS, "--json", "--env"]) | st.text(max_size=3)).map(
    "".join
)


@SEEDED
@given(TEXT)
def test_any_cell_is_read_or_refused(cell):
    try:
        pieces = split_cell(cell)
        lines = [piece.text for piece in pieces if isinstance(piece, Line)]
        assert len(lines) <= cell.count("%fabric")
        for line in lines:
            read(line)
    except UsageError as error:
        assert len(str(error)) < 400


@SEEDED
@given(TEXT)
def test_any_text_in_a_literal_stays_code(text):
    cell = f"x = {text!r}\ny = {[text]!r}\n"
    assert split_cell(cell + "%fabric sync") == [Code(cell), Line("sync")]


def test_names_expand_in_a_word():
    values = {"n": "3", "odd": "{n} $n"}
    assert expand_word("run-{n}-$n-{{n}}-$other-{odd}", values) == "run-3-3-{n}-$other-{n} $n"
    with pytest.raises(UsageError, match="no variable 'm'"):
        expand_word("{m}", values)
    assert expand_word("{{n+1}}{1-a}", values) == "{n+1}{1-a}"
    for expression in ("{n+1}", "{n:03}", "{odd[0]}", "{odd.name}"):
        with pytest.raises(UsageError, match="not a variable's name"):
            expand_word(f"run-{expression}", values)


@pytest.mark.parametrize("value", ["a b", "'; echo x #", '"$(echo x)"', "`echo x`\\", "$HOME\n*"])
def test_a_value_stays_text_in_a_shell_command(value):
    command = r"""printf '%s|' {v} $v "<{v}>" '<{v}>' '$v' \$v "$UNSET" {other} '\' {v}"""
    printed = subprocess.check_output(["sh", "-c", expand_shell(command, {"v": value})], text=True)
    assert printed.split("|")[:-1] == [
        value,
        value,
        *[f"<{value}>"] * 2,
        "$v",
        "$v",
        "",
        "{other}",
        "\\",
        value,
    ]
