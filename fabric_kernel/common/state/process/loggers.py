"""The configuration of `logging`."""

from __future__ import annotations

import logging
import sys
from typing import Any

from fabric_kernel.common.state.context import Loading, Saving
from fabric_kernel.common.state.kinds.references import is_local_module
from fabric_kernel.common.state.process.aspect import Aspect


def _later_loggers(saving: Saving) -> list[logging.Logger]:
    """Those that are not the kernel's own. None unless the notebook has had to do with logging."""
    if not any(name.partition(".")[0] == "logging" for name in saving.facts.imports):
        return []
    return [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if name not in saving.session.first_loggers and isinstance(logger, logging.Logger)
    ]


def _is_set_up_here(saving: Saving, logger: logging.Logger) -> bool:
    """A library's logger gets its handlers from the import."""
    module = sys.modules.get(logger.name.partition(".")[0])
    is_set_up = logger.handlers or logger.filters or logger.disabled or not logger.propagate
    return bool(is_set_up) and (module is None or is_local_module(saving, module))


def _capture_loggers(saving: Saving) -> dict[str, Any]:
    named = [logging.root.manager.loggerDict.get(name) for name in (*saving.facts.loggers, "__main__")]
    own = [logger for logger in _later_loggers(saving) if _is_set_up_here(saving, logger)]
    loggers: list[Any] = [logging.root, *named, *own, *saving.variables.values()]
    return {
        logger.name: (
            logger,
            logger.level,
            logger.propagate,
            logger.disabled,
            logger.handlers,
            logger.filters,
        )
        for logger in loggers
        if issubclass(type(logger), logging.Logger)
    }


def _apply_logger(loading: Loading, part: tuple[str, Any]) -> None:
    logger, level, logger.propagate, logger.disabled, logger.handlers, logger.filters = part[1]
    logger.setLevel(level)


def _capture_levels(saving: Saving) -> dict[str, Any]:
    return {
        "loggers": {logger.name: logger.level for logger in _later_loggers(saving) if logger.level},
        "names": dict(logging._levelToName),
        "disabled": logging.root.manager.disable,
        "captures warnings": vars(logging)["_warnings_showwarning"] is not None,
    }


def _apply_levels(loading: Loading, saved: dict[str, Any]) -> None:
    for name, level in saved["loggers"].items():
        logging.getLogger(name).setLevel(level)
    for level, name in saved["names"].items():
        logging.addLevelName(level, name)
    logging.disable(saved["disabled"])
    logging.captureWarnings(saved["captures warnings"])


ASPECTS = [
    Aspect("logging's levels", _capture_levels, _apply_levels),
    Aspect("logger", _capture_loggers, _apply_logger, in_parts=True),
]
