"""Sandboxes share a layer, so one may import while another installs."""

import os

from fabric_kernel.common.packages import placement
from fabric_kernel.common.packages.inventory import distributions_in

FILES = ("tool/__init__.py", "tool/part/__init__.py", "tool/part/deep.py", "tool/values.py", "tool.libs/a.so")


def fetched(site, text=""):
    names = (*FILES, "tool-1.0.dist-info/METADATA")
    for name in names:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text if name in FILES else "Name: tool\nVersion: 1.0\n")
    (site / "tool-1.0.dist-info/RECORD").write_text("".join(f"{name},,\n" for name in names))
    return distributions_in(str(site))


def new_layer(folder):
    (site := folder / "layer/lib/python/site-packages").mkdir(parents=True)
    return site


def test_a_package_is_found_whole_or_not_at_all(tmp_path, monkeypatch):
    site, seen, replace = new_layer(tmp_path), [], os.replace

    def replace_and_look(*paths):
        replace(*paths)
        is_found = (site / "tool/__init__.py").exists() or any(distributions_in(str(site)))
        seen.append((is_found, all((site / name).exists() for name in FILES)))

    monkeypatch.setattr(os, "replace", replace_and_look)
    placement.place_in_layer(fetched(tmp_path / "first"), str(site), ())
    assert set(seen) == {(False, False), (True, True)}
    assert [each.version for each in distributions_in(str(site))] == ["1.0"]


def test_a_second_install_of_the_same_files_takes_none_away(tmp_path):
    site = new_layer(tmp_path)
    placement.place_in_layer(fetched(tmp_path / "first"), str(site), ())
    with open(site / "tool/values.py") as in_use:
        placement.place_in_layer(fetched(tmp_path / "second"), str(site), ["tool"])
        assert os.fstat(in_use.fileno()).st_nlink == 1
    assert (site / "tool-1.0.dist-info/REQUESTED").exists()
    placement.place_in_layer(fetched(tmp_path / "third", "patched = 1"), str(site), ())
    assert (site / "tool/values.py").read_text() == "patched = 1"
