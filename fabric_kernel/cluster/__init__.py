"""A Dask cluster beside the notebook. Fabric starts and supplies its workers, and schedules nothing."""
