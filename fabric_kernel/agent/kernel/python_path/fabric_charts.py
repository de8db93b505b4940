"""The matplotlib backend of a program whose figures the host wants: shown ones, and those open at its exit.

Each goes into the file that `FABRIC_CHARTS` names, as a line of JSON with its formats by MIME type.
"""

import atexit
import base64
import importlib.util
import io
import json
import os
import sys
from typing import Any

import matplotlib.pyplot as plt  # type: ignore[import-not-found,unused-ignore]
from matplotlib.backends.backend_agg import FigureCanvasAgg  # type: ignore[import-not-found,unused-ignore]

FigureCanvas = FigureCanvasAgg


def _import_fabric() -> None:
    """It is not on a program's import path."""
    package = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
    spec = importlib.util.spec_from_file_location("fabric_kernel", os.path.join(package, "__init__.py"))
    if spec and spec.loader and spec.name not in sys.modules:
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])


def show(*_: Any, **__: Any) -> None:
    _import_fabric()
    from fabric_kernel.agent.kernel.charts import formats_of

    for figure in map(plt.figure, plt.get_fignums()):
        figure.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
        shown = {"text/plain": repr(figure), "image/png": base64.b64encode(picture.getvalue()).decode()}
        with open(os.environ["FABRIC_CHARTS"], "a") as file:
            file.write(json.dumps(shown | (formats_of(figure) or {})) + "\n")
        plt.close(figure)


atexit.register(show)
