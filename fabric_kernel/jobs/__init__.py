"""Cells that run beside the notebook, each in a sandbox that needs no host."""
