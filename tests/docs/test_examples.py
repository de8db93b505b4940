"""The manual's examples, run as they are written."""

import ast
import inspect
import re

from fabric_kernel import AsyncSandbox, Sandbox
from tests.docs.pages import REPOSITORY, blocks
from tests.support.needs import need_program
from tests.support.notebook import Notebook
from tests.support.standins.e2b import E2BStandIn


def test_the_readme_and_the_commands_page(folder):
    need_program("bwrap")
    (example,) = blocks(REPOSITORY / "README.md", "python")
    (naming,) = blocks(REPOSITORY / "docs" / "commands.md", "python")
    with Notebook(folder) as notebook:
        first = notebook.fabric("status")["sandbox_id"]
        assert notebook.value(example) in ("16", "np.int64(16)")
        assert notebook.fabric("status")["sandbox_id"] != first
        assert "Saved snapshot trial 7" in notebook.run(naming).shown
    assert (folder / "runs" / "trial 7").is_dir()


def with_assertions(code):
    """A comment that begins with a quote is the value of its line."""
    return re.sub(r"(?m)^( *)(.+)  # ('.*)$", r"\1assert (\2) == (\3)", code)


async def test_the_python_api_page(folder, monkeypatch):
    need_program("bwrap")
    monkeypatch.chdir(folder)
    examples = [*map(with_assertions, blocks(REPOSITORY / "docs" / "python-api.md", "python"))]
    assert sum(example.count("assert ") for example in examples) >= 4
    # Without a network, the example's server has a port of its own.
    with E2BStandIn().running(monkeypatch) as service, Sandbox.create("local", network=False) as box:
        for example in examples:
            program = compile(example, "python-api.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            result = eval(program, {"AsyncSandbox": AsyncSandbox, "box": box})
            if inspect.iscoroutine(result):
                await result
        assert service.calls and not service.live
