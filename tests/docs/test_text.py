"""What the manual tells people to type is read by the real parsers, and its links lead somewhere."""

import contextlib
import re
import shlex

import pytest

from fabric_kernel.cli import table as terminal
from fabric_kernel.commands.cells import Burst, Line
from fabric_kernel.commands.runner import read_line
from fabric_kernel.commands.spec import Call
from fabric_kernel.config.fabric_file import FabricFile
from fabric_kernel.config.options import make_target
from fabric_kernel.errors import UsageError
from fabric_kernel.providers import Provider
from fabric_kernel.reporter import Reporter
from fabric_kernel.sandbox.targets import check_provider_name, open_provider
from tests.docs.pages import PAGES, REPOSITORY, blocks, prose, spans


def found_by(pattern, *, in_prose=True):
    """Each different match in a line of a block or in a span, with a page that has it."""
    found = {
        match[1]: page.name
        for page in PAGES
        for text in ("".join(blocks(page)).splitlines() + spans(page) * in_prose)
        if (match := re.search(pattern, text))
    }
    assert found
    return found.items()


@contextlib.contextmanager
def blaming(page, text):
    """Prose may name a command without its arguments, or an option without its value."""
    try:
        yield
    except UsageError as error:
        is_example = any(text in block for each in PAGES for block in blocks(each))
        if is_example or not re.search(" is missing| needs a value", str(error)):
            pytest.fail(f"{page}: {text}: {error}")


def check_target(call, folder):
    name = call.get("target") or call.get("provider") or call.get("on") or "local"
    target = make_target(name, call.options, folder)
    if name != "host" and target.provider != "local":
        # A provider's own checks would look for the keys and files that an example names.
        Provider.check_options(open_provider(target, folder, Reporter()))


def read_magic(text):
    words = text.partition("fabric")[2]
    read_line(Burst(words, "") if text.startswith("%%") else Line(words), call := Call(None))
    return call


def test_magics_parse():
    for text, page in found_by(r"^(%%?fabric(?: .*)?)$"):
        with blaming(page, f"{text}\n"):
            read_magic(re.sub(r"[\[\]]", "", text))


def test_providers_take_the_options_that_examples_give_them(folder):
    for text, page in found_by(r"^(%%?fabric .*)$", in_prose=False):
        with blaming(page, f"{text}\n"):
            check_target(read_magic(text), folder)


def test_command_lines_parse():
    for text, page in found_by(r"(?:^|\$\()fabric ([a-z].*?)\)?$"):
        name, *words = shlex.split(re.sub(r"\[\w+\]| < .*", "", text), comments=True)
        with blaming(page, f"fabric {text}\n"):
            terminal.read_words(terminal.find_command(name), words, Call(None))


def test_fabric_files_load(folder):
    files = [block for page in PAGES for block in blocks(page, "", "text") if re.match(r"[\w-]+: ", block)]
    lines = [span for page in PAGES for span in spans(page) if re.match(r"(?!key:)[a-z_]+: \S", span)]
    assert files and lines
    for text in files + lines:
        (folder / ".fabric").write_text(text)
        assert FabricFile(folder / ".fabric", check_provider_name).all_targets()


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_resolve_and_reach_every_page():
    reached = {REPOSITORY / "README.md"}
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
            linked = (page.parent / path).resolve() if path else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (page.name, path, anchor)
            reached |= {linked} - {page}
    assert set(PAGES) <= reached


def test_paths_in_the_repository_exist():
    for path, page in found_by(r"(?:^| )((?:scripts|tests|notebooks|benchmarks|fabric_kernel)/[\w/.-]*)"):
        assert (REPOSITORY / path).exists(), (page, path)
