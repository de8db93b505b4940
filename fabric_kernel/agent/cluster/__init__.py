"""A sandbox as a member of a Dask cluster."""
