"""Looks at what Fabric keeps on the host."""

from fabric_kernel.snapshots import Store


def autosaves(notebook_path):
    """Newest first. A notebook without a name goes by its folder."""
    return Store().autosaves(str(notebook_path))


def autosaved_cell(notebook_path):
    """The number of the cell whose state came home last."""
    return next((summary.note["cell"] for summary in autosaves(notebook_path)), None)
