"""The contract suite's notebook driver, which the other tests share."""

from fabric_kernel.testing.notebook import WAIT, Notebook, Outcome, until

__all__ = ["WAIT", "Notebook", "Outcome", "until"]
