"""Moving a notebook's state between runtimes: delivery, restore and handoff."""
