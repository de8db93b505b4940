"""Which variables a `%%fabric` cell is sent."""

import types

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from fabric_kernel.common.shell.reads import _Cell


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("a = 1; b = a + c", "c"),
        ("a = a + 1; b += 1; del c; d[0] = 1", "a b c d"),
        ("if a: b = c = 1\nelse: c = 2\nb, c", "a b"),
        ("for a in b:\n    if a: break\n    c = a\nc", "b c"),
        ("with a as b: b\ntry: import c\nexcept d as e: c = e\nc", "a d"),
        ("[a for a in b if c]; lambda d: d + e; f'{f}'; await g  # h", "b c e f g"),
        ("def a(b=c):\n    d = b\n    return a(d, e)\nclass f(g): pass\na(f)", "c e g"),
        ("%time a = b\na\n!echo $c {d[0]} e", "b c d"),
        ("%%timeit -n 1\na", "a n"),
        ("a = = b", "a b"),
    ],
)
def test_a_name_counts_if_it_may_be_read_before_it_is_assigned(code, names):
    shell = types.SimpleNamespace(transform_cell=TransformerManager().transform_cell)
    assert _Cell(shell).read(code, set()) - {"get_ipython", "__name__"} == set(names.split())
