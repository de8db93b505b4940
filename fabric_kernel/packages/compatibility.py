"""Which wheels and requirements hold on a platform that is not this computer's."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Iterator

from packaging import tags
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from fabric_kernel.common.packages.distribution import Distribution
from fabric_kernel.packages.platforms import Platform

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_GLIBCS_OF_UV = (17, 28, *range(31, 41))
_DARWIN_TO_MACOS = 9


def fits(distribution: Distribution, platform: Platform) -> bool:
    """Whether an installed distribution would work if its files were copied there."""
    declared = [line[4:].strip() for line in distribution.read("WHEEL").splitlines() if line[:4] == "Tag:"]
    try:
        python_fits = platform.version in SpecifierSet(",".join(distribution.field("requires-python")))
        offered = {tag for text in declared for tag in tags.parse_tag(text)}
    except (InvalidSpecifier, ValueError):
        return False
    portable = distribution.pure if distribution.editable else not offered.isdisjoint(_tags(platform))
    # conda moves libraries and scripts out of a package's own files.
    return (
        python_fits and portable and (distribution.pure or distribution.read("INSTALLER").strip() != "conda")
    )


def requirements_on(platform: Platform, lines: Iterable[str], extra: str = "") -> Iterator[Requirement]:
    """Those that apply there, or that `extra` adds, without labels such as `+cpu`. Bad lines are skipped."""
    markers = _markers(platform)
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, RecursionError):
            requirement = Requirement(line)
            marker = requirement.marker
            applies = not marker or marker.evaluate(markers)
            if extra:
                applies = not applies and marker is not None and marker.evaluate(markers | {"extra": extra})
            if applies:
                limits = re.sub(r"(==[^,+]*)\+[^,]*", r"\1", str(requirement.specifier).replace("===", "=="))
                requirement.specifier = SpecifierSet(limits)
                yield requirement


def uv_flags(platform: Platform) -> list[str]:
    machine = "aarch64" if platform.machine == "arm64" else platform.machine
    if platform.system == "darwin":
        system = "apple-darwin"
    elif glibc := _glibc(platform):
        system = f"manylinux_2_{max((known for known in _GLIBCS_OF_UV if known <= glibc), default=17)}"
    else:
        system = "unknown-linux-musl"
    return ["--python-version", platform.version, f"--python-platform={machine}-{system}"]


def _glibc(platform: Platform) -> int:
    return int(platform.libc.partition(".")[2] or 0)


@functools.cache
def _tags(platform: Platform) -> frozenset[tags.Tag]:
    version = tuple(map(int, platform.minor.split(".")))
    systems = _systems(platform) or ["any"]
    found = set(tags.compatible_tags(version, platforms=systems))
    if platform.implementation == "cpython":
        found |= set(tags.cpython_tags(version, [f"cp3{version[1]}{platform.threads}"], systems))
    return frozenset(found)


def _systems(platform: Platform) -> list[str]:
    """Never plain `linux_x86_64`: such a build needs the libraries of the machine that made it."""
    if platform.libc.startswith("darwin"):
        macos = int(platform.libc.removeprefix("darwin")) - _DARWIN_TO_MACOS
        return list(tags.mac_platforms((macos, 0), platform.machine))
    names = ["musllinux_1_1", "musllinux_1_2"] if platform.libc == "musl" else []
    names += [f"manylinux_2_{minor}" for minor in range(5, _glibc(platform) + 1)]
    names += [name for minor, name in _OLD_MANYLINUX.items() if minor <= _glibc(platform)]
    return [f"{name}_{platform.machine}" for name in names]


def _markers(platform: Platform) -> dict[str, str]:
    implementation = {"cpython": "CPython", "pypy": "PyPy"}.get(platform.implementation, "")
    return {
        "python_version": platform.minor,
        "python_full_version": platform.version,
        "implementation_name": platform.implementation,
        "implementation_version": platform.version,
        "platform_python_implementation": implementation,
        "os_name": "posix",
        "sys_platform": platform.system,
        "platform_system": platform.system.capitalize(),
        "platform_machine": platform.machine,
        "extra": "",
    }
