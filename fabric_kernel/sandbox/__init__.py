"""One sandbox: its lifetime, records and watchdog, its kernel, commands in it, and moving its state."""
