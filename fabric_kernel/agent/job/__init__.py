"""The job that a sandbox runs without a host."""
