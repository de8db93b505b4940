"""Options and random state of the data libraries that the notebook has imported."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.live_figures import close_figures
from fabric_kernel.common.state.process.aspect import Aspect

INLINE_SETTINGS = ("figure_formats", "print_figure_kwargs", "close_figures")
NUMPY_DEFAULTS = (
    {
        "precision": 8,
        "threshold": 1000,
        "edgeitems": 3,
        "linewidth": 75,
        "suppress": False,
        "sign": "-",
        "floatmode": "maxprec",
        "legacy": False,
    },
    {"all": "warn", "under": "ignore"},
)


def _through(
    name: str,
    module: str,
    get: Callable[[Any], Any],
    put: Callable[[Any, Any], object],
    reset: Callable[[Any], object] | None = None,
) -> Aspect:
    def capture(saving: Saving) -> Any:
        saving.modules.add(module)
        return get(sys.modules[module])

    return Aspect(
        name, capture, lambda loading, value: put(import_module(module), value), module, reset=reset
    )


def _get_numpy_options(numpy: Any) -> Any:
    return {
        name: value for name, value in numpy.get_printoptions().items() if name != "override_repr"
    }, numpy.geterr()


def _set_numpy_options(numpy: Any, options: Any) -> None:
    numpy.set_printoptions(**options[0])
    numpy.seterr(**options[1])


def _get_pandas_options(pandas: Any) -> dict[str, Any]:
    config, changed = pandas._config.config, {}
    for name, option in config._registered_options.items():
        value = getattr(config, "_global_config", None) or config.config
        for part in name.split("."):
            value = value[part]
        if value is not option.defval and value != option.defval:
            changed[name] = value
    return changed


def _set_pandas_options(pandas: Any, changed: dict[str, Any]) -> None:
    known = pandas._config.config._registered_options
    for name, value in ({name: known[name].defval for name in _get_pandas_options(pandas)} | changed).items():
        if name in known:
            pandas.set_option(name, value)


def _get_plot_style(matplotlib: Any) -> dict[str, Any]:
    defaults = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        name: value
        for name, value in dict.items(matplotlib.rcParams)
        if name != "backend" and value is not defaults.get(name) and value != defaults.get(name)
    }


def _set_plot_style(matplotlib: Any, changed: dict[str, Any]) -> None:
    undone = {name: matplotlib.rcParamsOrig[name] for name in _get_plot_style(matplotlib)}
    matplotlib.rcParams.update(
        {name: value for name, value in (undone | changed).items() if name in matplotlib.rcParams}
    )


def _capture_backend(saving: Saving) -> tuple[str | None, bool, dict[str, Any]]:
    # Asking for the backend in the usual way would choose one.
    backend = dict.get(sys.modules["matplotlib"].rcParams, "backend")
    inline = sys.modules.get("matplotlib_inline.config")
    settings = (
        {name: getattr(inline.InlineBackend.instance(), name) for name in INLINE_SETTINGS} if inline else {}
    )
    is_started = getattr(sys.modules.get("matplotlib.pyplot"), "_backend_mod", None) is not None
    if isinstance(backend, str) and ("ipympl" in backend or backend == "widget"):
        saving.modules.add("ipympl")
    return backend if isinstance(backend, str) else None, is_started, settings


def _apply_backend(loading: Loading, saved: tuple[str | None, bool, dict[str, Any]]) -> None:
    backend, is_started, settings = saved
    matplotlib = import_module("matplotlib")
    if loading.replace and "matplotlib.pyplot" in sys.modules:
        close_figures()
    if backend and is_started and any(name in backend for name in ("inline", "ipympl", "widget")):
        loading.shell.enable_matplotlib("inline" if "inline" in backend else "widget")
    elif backend:
        matplotlib.use(backend)
    for name, value in settings.items():
        setattr(import_module("matplotlib_inline.config").InlineBackend.instance(), name, value)


def _open_figures(saving: Saving) -> dict[str, Any]:
    """With the current one last. Loading one gives it back to pyplot."""
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    return {str(manager.num): manager.canvas.figure for manager in managers}


def _get_torch_settings(torch: Any) -> tuple[Any, ...]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_rng_state(), on_gpus


def _set_torch_settings(torch: Any, settings: tuple[Any, ...]) -> None:
    torch.set_default_dtype(settings[0])
    torch.set_grad_enabled(settings[1])
    torch.set_rng_state(settings[2])
    if settings[3] and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(settings[3][: torch.cuda.device_count()])


def _get_torch_arithmetic(torch: Any) -> tuple[Any, ...]:
    is_strict = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    cudnn = torch.backends.cudnn
    return is_strict, only_warns, cudnn.deterministic, cudnn.benchmark, torch.get_float32_matmul_precision()


def _set_torch_arithmetic(torch: Any, saved: tuple[Any, ...]) -> None:
    # Even setting the default would cost the import of PyTorch's compiler.
    if saved[:2] != _get_torch_arithmetic(torch)[:2]:
        torch.use_deterministic_algorithms(saved[0], warn_only=saved[1])
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = saved[2:4]
    if saved[4] != torch.get_float32_matmul_precision():
        torch.set_float32_matmul_precision(saved[4])


def _set_numpy_random(random: Any, state: dict[str, Any]) -> None:
    if state["bit_generator"] != random.get_state(False)["bit_generator"]:
        random.set_bit_generator(getattr(random, state["bit_generator"])())
    random.set_state(state)


def _get_colormaps(matplotlib: Any) -> dict[str, Any]:
    known = matplotlib.colormaps
    return {name: known[name] for name in sorted(set(known) - set(known._builtin_cmaps))}


def _set_colormaps(matplotlib: Any, added: dict[str, Any]) -> None:
    for name, colormap in added.items():
        matplotlib.colormaps.register(colormap, name=name, force=True)


def _get_colours(colors: Any) -> dict[str, Any]:
    """seaborn's themes, for one, give `"b"` another colour."""
    usual = colors.BASE_COLORS | colors.CSS4_COLORS
    named = colors.get_named_colors_mapping()
    return {name: named[name] for name in named if ":" not in name and named[name] != usual.get(name)}


def _set_colours(colors: Any, changed: dict[str, Any]) -> None:
    usual, named = colors.BASE_COLORS | colors.CSS4_COLORS, colors.get_named_colors_mapping()
    for name, colour in (
        {name: usual[name] for name in usual.keys() & _get_colours(colors)} | changed
    ).items():
        named[name] = colour


def _default_duckdb(saving: Saving) -> Any:
    return sys.modules["duckdb"].default_connection() if "duckdb." in saving.facts.hints else None


def _get_memory_files(memory: Any) -> tuple[dict[str, bytes], list[str]]:
    shared = memory.MemoryFileSystem
    return {path: file.getvalue() for path, file in shared.store.items()}, list(shared.pseudo_dirs)


def _set_memory_files(memory: Any, saved: tuple[dict[str, bytes], list[str]]) -> None:
    disk = memory.MemoryFileSystem()
    disk.store.clear()
    disk.store.update({path: memory.MemoryFile(disk, path, data) for path, data in saved[0].items()})
    disk.pseudo_dirs[:] = saved[1]


EARLY = [Aspect("Matplotlib's backend", _capture_backend, _apply_backend, "matplotlib")]
ASPECTS = [
    Aspect(
        "figure",
        _open_figures,
        lambda loading, part: import_module("matplotlib.pyplot").figure(part[1]),
        "matplotlib._pylab_helpers",
        in_parts=True,
    ),
    Aspect("DuckDB's default database", _default_duckdb, lambda loading, connection: None, "duckdb"),
    _through(
        "Matplotlib's style",
        "matplotlib",
        _get_plot_style,
        _set_plot_style,
        lambda mpl: _set_plot_style(mpl, {"interactive": mpl.is_interactive()}),
    ),
    _through("Matplotlib's colour maps", "matplotlib", _get_colormaps, _set_colormaps),
    _through("Matplotlib's named colours", "matplotlib.colors", _get_colours, _set_colours),
    _through(
        "PyTorch's print options",
        "torch",
        lambda torch: dict(vars(torch._tensor_str.PRINT_OPTS)),
        lambda torch, saved: vars(torch._tensor_str.PRINT_OPTS).update(saved),
    ),
    _through(
        "NumPy's options",
        "numpy",
        _get_numpy_options,
        _set_numpy_options,
        lambda numpy: _set_numpy_options(numpy, NUMPY_DEFAULTS),
    ),
    _through(
        "pandas' options",
        "pandas",
        _get_pandas_options,
        _set_pandas_options,
        lambda pandas: _set_pandas_options(pandas, {}),
    ),
    _through(
        "Polars' options",
        "polars",
        lambda pl: pl.Config.save(),
        lambda pl, text: pl.Config.load(text),
        lambda pl: pl.Config.restore_defaults(),
    ),
    _through(
        "scikit-learn's options",
        "sklearn",
        lambda sk: sk.get_config(),
        lambda sk, saved: sk.set_config(**saved),
    ),
    _through(
        "fsspec's files in memory",
        "fsspec.implementations.memory",
        _get_memory_files,
        _set_memory_files,
        lambda memory: _set_memory_files(memory, ({}, [""])),
    ),
    _through("PyTorch's arithmetic", "torch", _get_torch_arithmetic, _set_torch_arithmetic),
    _through("PyTorch's settings", "torch", _get_torch_settings, _set_torch_settings),
    _through(
        "NumPy's random state",
        "numpy.random",
        lambda rng: rng.get_state(False),
        _set_numpy_random,
    ),
]
