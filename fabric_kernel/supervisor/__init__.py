"""One notebook's current sandbox: switching, autosave, recovery."""
