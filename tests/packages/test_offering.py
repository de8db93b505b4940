import json

from fabric_kernel.packages import host_catalog
from tests.support.pythons import need_python
from tests.support.wheelhouse import make_wheel

LIBRARY = "try:\n    import probed\nexcept ImportError:\n    probed = None\n"
LOOKUPS = """
import importlib.metadata as m, importlib.util as u
[point] = m.entry_points(group='console_scripts', name='tool')
print(bool(u.find_spec('plugin')), u.find_spec('not_offered'), m.version('Plugin'), point.value,
      m.packages_distributions()['plugin'], [d.name for d in m.distributions()].count('library'))
"""


async def test_a_package_is_installed_at_its_first_use_whoever_asks(sandboxes, tmp_path):
    source, target = await sandboxes.start(), await sandboxes.start(workspace="there")
    plain = ["probed", "in-child", "in-worker", "shadowed", "located", "after-restart", "late", "module"]
    for index in (source.index, target.index):
        for name in plain[:-1]:
            index.add(name, "1.0")
        index.add("module", "1.0", {"module/__init__.py": "", "module/__main__.py": "print('main')"})
        index.add("library", "1.0", {"library.py": LIBRARY})
        for name, command in (("plugin", "tool"), ("program", "run-me")):
            index.add(name, "1.0", {f"{name}.py": "def go(): print('ran')"}, scripts={command: f"{name}:go"})
        for name in ("one", "two"):
            index.add(f"cloud-{name}", "1.0", {f"cloud/{name}/__init__.py": ""})
    source.index.add("lost", "1.0")
    sandboxes.host_index.add("not-offered", "1.0")
    await source.install(*plain, "library plugin program cloud-one cloud-two lost")
    catalog = json.loads(json.dumps(await source.packages.catalog()))
    await target.sandbox.offer(catalog | {"home_sites": []})

    async def installed_by(code, printed=""):
        target.told.notices.clear()
        assert await target.run(code) == printed
        return [notice.removeprefix("Installed ").split()[0] for notice in target.told.notices]

    assert await installed_by("import library; print(library.probed.__version__)", "1.0") == [
        "library",
        "probed",
    ]
    assert await installed_by(LOOKUPS, "True None 1.0 plugin:go ['plugin'] 1") == []
    assert await installed_by("point.load()()", "ran") == ["plugin"]
    assert await installed_by("print(open(u.find_spec('located').origin).read()[:5])", "__ver") == ["located"]
    assert await installed_by("!python -c 'import in_child'") == ["in-child"]
    assert await installed_by("!python -m module", "main") == ["module"]
    assert await installed_by("!run-me", "ran") == ["program"]
    worker = "import multiprocessing\nwith multiprocessing.get_context('spawn').Pool(1) as pool:"
    worker += " pool.apply(exec, ['import in_worker'])"
    assert await installed_by(worker) == ["in-worker"]
    (tmp_path / "there" / "shadowed").mkdir()
    assert await installed_by("import shadowed; print(shadowed.__version__)", "1.0") == ["shadowed"]
    assert await installed_by("import cloud.one") == ["cloud-one"]
    assert await installed_by("from cloud import two") == ["cloud-two"]
    assert await installed_by("import not_offered", "ModuleNotFoundError") == []
    assert await installed_by("import lost", "ModuleNotFoundError") == ["lost"]
    assert target.told.notices[0].startswith("lost 1.0 could not be installed")
    again = "try: import lost\nexcept ImportError as error: print('--setup' in str(error))"
    assert await installed_by(again, "True") == []

    ask = "import sys; print([f.install(['not-offered']) for f in sys.meta_path if 'Offer' in str(f)])"
    assert await target.run(ask) == "['']"
    assert await target.run("import not_offered") == "ModuleNotFoundError"

    await target.sandbox.start_kernel(fresh=True)
    assert await installed_by("import after_restart") == ["after-restart"]
    await target.packages.close()
    assert await installed_by("import late", "ModuleNotFoundError") == []


async def test_with_no_index_this_computers_copies_are_sent_and_kept_current(sandboxes, tmp_path):
    source = await sandboxes.start()
    python = need_python("3.12")
    for text in ("first", "edited"):
        wheel = make_wheel(tmp_path / text, "ours", "1.0", {"ours.py": f"print({text!r})"}, about={})
        await source.install("--reinstall", wheel)
        target = await sandboxes.start(python=python, workspace="there")
        await target.sandbox.offer(await source.packages.catalog())
        assert await target.run("import ours, iniconfig") == text
        assert any("iniconfig" in notice for notice in target.told.notices) == (text == "first")
        await sandboxes.stop(target)


def test_the_catalog_names_commands_and_entry_points():
    [entry] = [entry for entry in host_catalog()["packages"] if entry["name"] == "pytest"]
    assert "pytest" in entry["commands"] and "[console_scripts]" in entry["entry_points"]
