"""Arrays and data frames as plain data: each taken apart into buffers, lists and the names of its types."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from fabric_kernel.common.errors import AgentError
from fabric_kernel.common.state.recipes import kind_name

FAMILIES = (
    *("numpy.generic", "pandas.RangeIndex", "pandas.MultiIndex", "pandas.Index"),
    *("pandas.Categorical", "pandas.ExtensionArray", "polars.DataType"),
)
# No objects, and so no pointers; and no items without size, of which there could be any number.
RAW_TYPE = re.compile(r"[<>|][biufcmMSU][1-9]\d*(\[\w+\])?")
# pandas looks a type's name up among those that any package has registered, so only its own are let in.
PANDAS_TYPE = re.compile(r"U?Int\d+|Float\d+|boolean|str|string|period\[[\w-]+\]|\w+(\[\w+\])?\[pyarrow\]")
POLARS_SETTINGS = {
    "Datetime": ("time_unit", "time_zone"),
    "Duration": ("time_unit",),
    "Decimal": ("precision", "scale"),
    "List": ("inner",),
    "Array": ("inner", "size"),
}
POLARS_TYPE = re.compile(r"U?Int\d+|Float\d+|Boolean|String|Binary|Date|Time|Null|Categorical|Enum|Struct")


def only(kind: Any, value: Any) -> Any:
    """Keeps out a `range`, say, which is tiny until something lists it."""
    if not isinstance(value, kind):
        raise TypeError(f"a {type(value).__name__} is out of place")
    return value


def family_of(kind: type) -> str | None:
    return next((name for name in map(kind_name, kind.__mro__) if name in FAMILIES), None)


def _refuse(dtype: Any) -> AgentError:
    return AgentError(
        f"Values of type {dtype} are not plain data. Convert them to numbers, text or dates.", "usage"
    )


def _split_array(values: Any) -> list[Any]:
    dtype = values.dtype
    if dtype.names:
        return ["fields", list(values.shape), {name: values[name] for name in dtype.names}]
    if dtype.kind in "OT":
        return [dtype.kind, list(values.shape), values.ravel().tolist()]
    if not RAW_TYPE.fullmatch(dtype.str):
        raise _refuse(dtype)
    return [dtype.str, list(values.shape), memoryview(values.ravel().view("u1"))]


def _join_array(code: str, shape: list[int], content: Any) -> Any:
    numpy = import_module("numpy")
    if code == "fields":
        fields = {name: only(numpy.ndarray, field) for name, field in content.items()}
        if not fields or any(list(field.shape[: len(shape)]) != shape for field in fields.values()):
            raise ValueError("fields differ in shape")
        values = numpy.empty(
            shape, [(name, field.dtype, field.shape[len(shape) :]) for name, field in fields.items()]
        )
        for name, field in fields.items():
            values[name] = field
        return values
    if code in ("O", "T"):
        return numpy.fromiter(only(list, content), object).astype(code).reshape(only(list, shape))
    if not RAW_TYPE.fullmatch(code):
        raise ValueError(f"{code} is not a plain type")
    return numpy.frombuffer(only(memoryview, content), code).reshape(only(list, shape)).copy()


def _values(labelled: Any) -> Any:
    is_numpy = isinstance(labelled.dtype, import_module("numpy").dtype)
    return labelled.to_numpy() if is_numpy else labelled.array


def _column(values: Any) -> Any:
    return only(
        (import_module("numpy").ndarray, import_module("pandas").api.extensions.ExtensionArray), values
    )


def _split_extension(values: Any) -> list[Any]:
    if getattr(values.dtype, "tz", None):
        return ["zoned", values.tz_convert(None).to_numpy(), getattr(values.tz, "zone", values.tz)]
    if values.dtype.name.startswith("interval"):
        return ["interval", values.left, values.right, values.closed]
    if values.dtype.name.startswith("period"):
        return ["period", values.asi8, values.dtype.name]
    if not PANDAS_TYPE.fullmatch(values.dtype.name):
        raise _refuse(values.dtype)
    return [values.dtype.name, values.to_numpy(object, na_value=None).tolist()]


def _join_extension(name: str, values: Any, *more: Any) -> Any:
    pandas = import_module("pandas")
    if name == "zoned":
        zone = more[0]
        # A zone given as text could name any file.
        zone = import_module("zoneinfo").ZoneInfo(zone) if isinstance(zone, str) else zone
        return pandas.DatetimeIndex(_column(values)).tz_localize("UTC").tz_convert(zone).array
    if name == "interval":
        return pandas.arrays.IntervalArray.from_arrays(_index(values), _index(more[0]), more[1])
    if name == "period":
        return pandas.arrays.PeriodArray(_column(values), dtype=pandas.PeriodDtype(only(str, more[0])))
    if not PANDAS_TYPE.fullmatch(name):
        raise ValueError(f"{name} is not a plain type")
    return pandas.array(only(list, values), dtype=name)


def _index(index: Any) -> Any:
    return only(import_module("pandas").Index, index)


def _join_index(values: Any, name: Any, frequency: str | None) -> Any:
    index = import_module("pandas").Index(_column(values), dtype=values.dtype, name=name, tupleize_cols=False)
    return type(index)(index, freq=frequency) if frequency and index.dtype.kind in "mM" else index


def _join_levels(names: list[Any], *levels: Any) -> Any:
    return import_module("pandas").MultiIndex.from_arrays(
        [_column(level) for level in levels], names=only(list, names)
    )


def _join_series(values: Any, index: Any, name: Any) -> Any:
    return import_module("pandas").Series(_column(values), _index(index), values.dtype, name)


def _join_frame(index: Any, labels: Any, *columns: Any) -> Any:
    pandas = import_module("pandas")
    series = [pandas.Series(_column(values), dtype=values.dtype) for values in columns]
    frame = pandas.DataFrame(dict(enumerate(series))) if series else pandas.DataFrame(index=_index(index))
    frame.index, frame.columns = _index(index), _index(labels)
    return frame


def _split_polars_type(dtype: Any) -> list[Any]:
    name = type(dtype).__name__
    if name == "Enum":
        return [name, dtype.categories.to_list()]
    if name == "Struct":
        return [name, {field.name: field.dtype for field in dtype.fields}]
    if name not in POLARS_SETTINGS and not POLARS_TYPE.fullmatch(name):
        raise _refuse(dtype)
    return [name, *(getattr(dtype, setting) for setting in POLARS_SETTINGS.get(name, ()))]


def _join_polars_type(name: str, *settings: Any) -> Any:
    if name not in POLARS_SETTINGS and not POLARS_TYPE.fullmatch(name):
        raise ValueError(f"{name} is not a plain type")
    if name in ("Enum", "Struct"):
        only(list | dict, settings[0])
    return getattr(import_module("polars"), name)(*settings)


def _split_polars(series: Any) -> list[Any]:
    # As whole numbers, times keep their nanoseconds.
    return [
        series.name,
        series.dtype,
        (series.to_physical() if series.dtype.is_temporal() else series).to_list(),
    ]


def _join_polars(name: str, dtype: Any, items: list[Any]) -> Any:
    polars = import_module("polars")
    if only(polars.DataType, dtype).is_temporal():
        return polars.Series(only(str, name), only(list, items), polars.Int64).cast(dtype)
    return polars.Series(only(str, name), only(list, items), dtype)


def _pandas(name: str) -> Any:
    return getattr(import_module("pandas"), name)


KINDS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "numpy.ndarray": (_split_array, _join_array),
    "numpy.generic": (
        lambda value: [import_module("numpy").asarray(value)],
        lambda values: _column(values)[()],
    ),
    "pandas.NAType": (lambda value: [], lambda: _pandas("NA")),
    "pandas.NaTType": (lambda value: [], lambda: _pandas("NaT")),
    "pandas.Timedelta": (lambda value: [value.to_numpy()], lambda span: _pandas("Timedelta")(span)),
    "pandas.Timestamp": (lambda value: [_pandas("Index")([value])], lambda index: _index(index)[0]),
    "pandas.Period": (lambda value: [_pandas("Index")([value])], lambda index: _index(index)[0]),
    "pandas.ExtensionArray": (_split_extension, _join_extension),
    "pandas.Categorical": (
        lambda values: [values.codes, values.categories, values.ordered],
        lambda codes, labels, ordered: _pandas("Categorical").from_codes(
            _column(codes), _index(labels), ordered
        ),
    ),
    "pandas.RangeIndex": (
        lambda index: [index.start, index.stop, index.step, index.name],
        lambda start, stop, step, name: _pandas("RangeIndex")(start, stop, step, name=name),
    ),
    "pandas.MultiIndex": (
        lambda index: [
            list(index.names),
            *(_values(index.get_level_values(n)) for n in range(index.nlevels)),
        ],
        _join_levels,
    ),
    "pandas.Index": (
        lambda index: [_values(index), index.name, getattr(index, "freqstr", None)],
        _join_index,
    ),
    "pandas.Series": (lambda series: [_values(series), series.index, series.name], _join_series),
    "pandas.DataFrame": (
        lambda frame: [frame.index, frame.columns, *(_values(column) for _, column in frame.items())],
        _join_frame,
    ),
    "polars.DataType": (_split_polars_type, _join_polars_type),
    "polars.Series": (_split_polars, _join_polars),
    "polars.DataFrame": (
        lambda frame: frame.get_columns(),
        lambda *columns: import_module("polars").DataFrame(
            [only(import_module("polars").Series, column) for column in columns]
        ),
    ),
}
