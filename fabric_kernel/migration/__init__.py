"""Moving a notebook's state between runtimes: capture, restore and handoff."""
