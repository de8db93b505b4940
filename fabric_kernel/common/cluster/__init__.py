"""Dask in a sandbox: how its processes connect, and the scheduler beside the notebook."""
