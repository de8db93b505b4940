"""IPython's own state: history, extensions, magics, formatters and hooks."""

from __future__ import annotations

import pathlib
import sys
from typing import Any

from fabric_kernel.common.state.context import Context, Loading, Saving
from fabric_kernel.common.state.kinds.code import LAZY_ANNOTATIONS
from fabric_kernel.common.state.kinds.functions import is_from_notebook
from fabric_kernel.common.state.kinds.widgets import live_widgets
from fabric_kernel.common.state.namespace import RECENT_OUTPUTS, is_history
from fabric_kernel.common.state.process.aspect import Aspect
from fabric_kernel.common.state.recipes import ATOMS
from fabric_kernel.common.state.session import flat_config
from fabric_kernel.common.state.statements import Log, Statement

TRANSFORMERS = ("input_transformers_cleanup", "input_transformers_post", "ast_transformers")
RELOADER_SETTINGS = ("enabled", "check_all", "autoload_obj", "modules", "skip_modules")


def _capture_extensions(saving: Saving) -> dict[str, None]:
    loaded = saving.shell.extension_manager.loaded - saving.session.first_extensions
    names = sorted(name for name in loaded if name.partition(".")[0] != "fabric_kernel")
    saving.modules.update(name for name in names if name in sys.modules)
    return dict.fromkeys(names)


def _capture_inputs(saving: Saving) -> tuple[list[str], list[str]]:
    history = saving.shell.history_manager
    if not saving.secrets:
        return history.input_hist_parsed[:], history.input_hist_raw[:]
    return [*map(saving.redact, history.input_hist_parsed)], [*map(saving.redact, history.input_hist_raw)]


def _capture_statements(saving: Saving) -> list[tuple[Any, ...]]:
    """A statement that holds a secret loses its text, as it would run wrongly without that."""
    # Copies, because parts that the log shares would cost every save a subgraph.
    return [
        (
            cell,
            text if saving.redact(text) == text else "",
            (*binds,),
            (*stores,),
            tuple([(*call,) for call in calls]),
            (*reads,),
            {**inputs},
        )
        for cell, text, binds, stores, calls, reads, inputs in saving.session.statements
    ]


def _apply_statements(loading: Loading, statements: list[tuple[Any, ...]]) -> None:
    loading.session.statements = Log(Statement(*fields) for fields in statements)


def _push_hidden(loading: Loading, names: dict[str, Any]) -> None:
    """Leaves alone a name such as `_` that the notebook uses as a variable."""
    namespace, hidden = loading.shell.user_ns, loading.shell.user_ns_hidden
    for name, value in names.items():
        if name not in namespace or is_history(loading.shell, name, namespace[name]):
            namespace[name] = hidden[name] = value


def _apply_inputs(loading: Loading, inputs: tuple[list[str], list[str]]) -> None:
    if not loading.replace:
        return
    shell, (parsed, raw) = loading.shell, inputs
    history = shell.history_manager
    history.input_hist_parsed[:], history.input_hist_raw[:] = parsed, raw
    history.output_hist.clear()
    for name, value in list(shell.user_ns.items()):
        if is_history(shell, name, value):
            del shell.user_ns[name]
            shell.user_ns_hidden.pop(name, None)
    history._iii, history._ii, history._i, history._i00 = ["", "", "", "", *raw][-4:]
    _push_hidden(loading, {f"_i{number}": text for number, text in enumerate(raw) if number})
    _push_hidden(loading, {name: getattr(history, name) for name in ("_i", "_ii", "_iii")})
    for name in RECENT_OUTPUTS:
        _apply_output(loading, (name, ""))
    if not hasattr(shell, "is_fabric_sandbox"):
        shell.execution_count = len(raw)


def _capture_outputs(saving: Saving) -> dict[str, Any]:
    outputs = {str(number): value for number, value in saving.shell.history_manager.output_hist.items()}
    recent = {name: getattr(saving.shell.displayhook, name, "") for name in RECENT_OUTPUTS}
    return outputs | {name: value for name, value in recent.items() if type(value) is not str or value}


def _apply_output(loading: Loading, part: tuple[str, Any]) -> None:
    name, value = part
    if not loading.replace:
        return
    if name in RECENT_OUTPUTS:
        _push_hidden(loading, {name: value})
        setattr(loading.shell.displayhook, name, value)
    else:
        loading.shell.history_manager.output_hist[int(name)] = value
        _push_hidden(loading, {f"_{name}": value})


def _is_notebooks_own(context: Context, hook: Any) -> bool:
    return is_from_notebook(context, hook) or is_from_notebook(context, type(hook))


def _capture_hooks(saving: Saving) -> dict[str, Any]:
    shell = saving.shell
    hooks: dict[str, Any] = {}
    for kind, magics in shell.magics_manager.magics.items():
        for name, function in magics.items():
            if type(function).__name__ == "Alias":
                if (name, function.cmd) not in shell.alias_manager.default_aliases:
                    hooks[f"%{name}"] = ("alias", name, function.cmd)
            elif is_from_notebook(saving, function):
                hooks[f"%{name} {kind}"] = ("magic", function, kind, name)
    for mime, formatter in shell.display_formatter.formatters.items():
        for kind, function in formatter.type_printers.items():
            if is_from_notebook(saving, function):
                hooks[f"{mime} of {kind.__qualname__}"] = ("formatter", mime, kind, function)
    for event, callbacks in shell.events.callbacks.items():
        hooks[event] = (
            "event",
            event,
            [function for function in callbacks if _is_notebooks_own(saving, function)],
        )
    for chain in TRANSFORMERS:
        own = [each for each in getattr(shell, chain) if _is_notebooks_own(saving, each)]
        hooks[chain] = ("transformers", chain, own)
    return {name: hook for name, hook in hooks.items() if hook[-1] != []}


def _apply_hook(loading: Loading, part: tuple[str, Any]) -> None:
    shell, (kind, *arguments) = loading.shell, part[1]
    if kind == "alias":
        shell.alias_manager.soft_define_alias(*arguments)
    elif kind == "magic":
        shell.magics_manager.magics[arguments[1]][arguments[2]] = arguments[0]
    elif kind == "formatter":
        shell.display_formatter.formatters[arguments[0]].for_type(*arguments[1:])
    else:
        chain = shell.events.callbacks[arguments[0]] if kind == "event" else getattr(shell, arguments[0])
        chain[:] = [each for each in chain if not _is_notebooks_own(loading, each)] + arguments[1]


def _capture_config(saving: Saving) -> dict[str, Any]:
    first = saving.session.first_config
    # Each `%config` copies the earlier values, and not all of them can be compared.
    return {
        name: value
        for name, value in flat_config(saving.shell).items()
        if name not in first or (type(value) in ATOMS and value != first[name])
    }


def _apply_config(loading: Loading, part: tuple[str, Any]) -> None:
    section, _, trait = part[0].partition(".")
    change = type(loading.shell.config)({section: {trait: part[1]}})
    for configurable in set(loading.shell.configurables):
        if hasattr(configurable, "update_config"):
            configurable.update_config(change)


def _reloader(shell: Any) -> Any:
    return getattr(dict.get(shell.magics_manager.registry, "AutoreloadMagics"), "_reloader", None)


def _capture_settings(saving: Saving) -> dict[str, Any]:
    shell, reloader = saving.shell, _reloader(saving.shell)
    return {
        "shown": shell.ast_node_interactivity,
        "tracebacks": shell.InteractiveTB.mode,
        "precision": shell.display_formatter.formatters["text/plain"].float_precision,
        "pretty": shell.display_formatter.formatters["text/plain"].pprint,
        "folders": (shell.dir_stack[:], list(map(str, shell.history_manager.dir_hist))),
        "lazy annotations": bool(shell.compile.flags & LAZY_ANNOTATIONS),
        "autoreload": reloader
        and {name: getattr(reloader, name) for name in RELOADER_SETTINGS if hasattr(reloader, name)},
    }


def _apply_settings(loading: Loading, settings: dict[str, Any]) -> None:
    shell = loading.shell
    shell.ast_node_interactivity = settings["shown"]
    shell.InteractiveTB.set_mode(settings["tracebacks"])
    shell.display_formatter.formatters["text/plain"].float_precision = settings["precision"]
    shell.display_formatter.formatters["text/plain"].pprint = settings.get("pretty", True)
    if "folders" in settings:
        shell.dir_stack[:], visited = settings["folders"]
        shell.history_manager.dir_hist[:] = map(pathlib.Path, visited)
    shell.compile.flags &= ~LAZY_ANNOTATIONS
    shell.compile.flags |= LAZY_ANNOTATIONS * settings["lazy annotations"]
    if settings["autoreload"] and (reloader := _reloader(shell)):
        vars(reloader).update(settings["autoreload"])


EXTENSIONS = Aspect(
    "extension",
    _capture_extensions,
    lambda loading, part: loading.shell.extension_manager.load_extension(part[0]),
    in_parts=True,
)
ASPECTS = [
    Aspect("In", _capture_inputs, _apply_inputs),
    Aspect("statements", _capture_statements, _apply_statements),
    Aspect(
        "Out", _capture_outputs, _apply_output, in_parts=True, loss="Out[{part}] was left out, as {reason}."
    ),
    Aspect("hook", _capture_hooks, _apply_hook, in_parts=True),
    Aspect("%config", _capture_config, _apply_config, in_parts=True),
    Aspect("shell settings", _capture_settings, _apply_settings),
    # Those that are on the page but in no variable, as `interact` leaves them. Loading opens them.
    Aspect("widget", lambda saving: dict(live_widgets()), lambda loading, part: None, in_parts=True),
]
