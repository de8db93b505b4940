"""The kernel that Jupyter launches: its sockets, the cell queue, and the relay to the current sandbox."""
