"""Steps for the `notebook` fixture, besides cells."""

SAVE = {"do": "save"}
# Later saves treat any value as they would one with thousands of objects.
AS_IF_MANY = {"do": "prefer subgraphs"}


def save(*names):
    return {"do": "save", "names": names}


def load(saved, replace=True):
    """`saved` is a save's result, or its number among the saves of this run."""
    return {"do": "load", "saved": saved, "replace": replace}
