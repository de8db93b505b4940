import json
import textwrap

from fabric_kernel.packages import host_catalog
from tests.support.pythons import need_python

LIBRARY = """
    import contextlib, importlib, importlib.util

    try:
        import probed
    except ImportError:
        probed = None

    def optional(name, errors="raise"):
        try:
            return importlib.import_module(name)
        except ImportError:
            if errors == "raise":
                raise ImportError(f"Install {name}.")
            return None

    def looks_around():
        with contextlib.suppress(ImportError):
            import probed
        try:
            optional("probed")
        except Exception:
            pass
        return optional("probed", errors="ignore"), importlib.util.find_spec("probed")

    def style():
        found = optional("styler", errors="ignore")
        if not found:
            raise AttributeError("Install styler.")

    def first_engine():
        for name in ("unknown", "engine"):
            try:
                return optional(name)
            except ImportError as error:
                last = error
        raise ImportError("No engine.")
"""


async def test_a_package_is_installed_when_a_cell_needs_it_and_only_then(sandboxes):
    source, target = await sandboxes.start(), await sandboxes.start()
    plain = ["probed", "engine", "plotter", "styler", "guarded", "after-restart", "lost"]
    for index in (source.index, target.index):
        for name in plain if index is source.index else plain[:-1]:
            index.add(name, "1.0")
        index.add("library", "1.0", {"library.py": textwrap.dedent(LIBRARY)})
        for name in ("one", "two"):
            index.add(f"cloud-{name}", "1.0", {f"cloud/{name}/__init__.py": ""})
    target.index.add("guarded", "2.0")
    sandboxes.host_index.add("not-offered", "1.0")
    await source.install(*plain, "library cloud-one cloud-two")
    await target.sandbox.offer(json.loads(json.dumps(await source.packages.catalog())))

    async def installed_by(code, printed=""):
        target.told.notices.clear()
        assert await target.run(code) == printed
        return [notice.removeprefix("Installed ").partition(",")[0] for notice in target.told.notices]

    assert await installed_by("import library") == ["library 1.0"]
    assert await installed_by("print(library.probed, *library.looks_around())", "None None None") == []
    assert await installed_by("import importlib.util as u; print(u.find_spec('probed'))", "None") == []
    assert await installed_by("library.optional('plotter');") == ["plotter 1.0"]
    assert await installed_by("library.style()") == ["styler 1.0"]
    assert await installed_by("library.first_engine();") == ["engine 1.0"]
    assert await installed_by("try: import guarded\nexcept ImportError: print('no')") == ["guarded 1.0"]
    assert await installed_by("import cloud.one") == ["cloud-one 1.0"]
    assert await installed_by("from cloud import two") == ["cloud-two 1.0"]
    assert await installed_by("import not_offered", "ModuleNotFoundError") == []
    [notice] = await installed_by("import lost", "ModuleNotFoundError")
    assert notice.startswith("lost 1.0 could not be installed")

    await target.run("import sys; sys.meta_path[-1]._ask(['not-offered', 7])")
    assert await target.run("import not_offered") == "ModuleNotFoundError"

    await target.sandbox.start_kernel(fresh=True)
    assert await installed_by("import after_restart") == ["after-restart 1.0"]
    await target.packages.close()
    assert await installed_by("import probed", "ModuleNotFoundError") == []


async def test_pandas_gets_what_a_cell_asks_of_it_and_not_what_it_looks_for(sandboxes):
    source, target = await sandboxes.start(), await sandboxes.start()
    tabulate = {"tabulate.py": "__version__ = '9.0'\ndef tabulate(*_, **__): return 'table'"}
    for index in (source.index, target.index):
        index.add("tabulate", "9.0", tabulate)
        index.add("numexpr", "9.0")
    await source.install("tabulate numexpr")
    await target.sandbox.offer(await source.packages.catalog())
    assert await target.run("import pandas; print(pandas.DataFrame({'a': [1]}).to_markdown())") == "table"
    assert target.told.notices == ["Installed tabulate 9.0, which the notebook had before it moved."]


async def test_with_no_index_the_hosts_own_copy_is_sent(sandboxes):
    target = await sandboxes.start(python=need_python("3.12"))
    await target.sandbox.offer(host_catalog())
    assert await target.run("import iniconfig") == ""
    assert target.told.notices[0].startswith("Installed iniconfig")
