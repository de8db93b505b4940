"""What decides how long a sandbox runs: its record, its lease, its watchdog and its ending."""
