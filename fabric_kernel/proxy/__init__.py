"""A sandbox's way out through this computer, for `--secret`, `--proxy` and `--network LIST`.

It is the only part of the host that acts on what a sandbox asks, so it runs only where a target asks for it.
"""
