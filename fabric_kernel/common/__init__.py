"""What the host and the agent both use. It travels to every sandbox, so it needs only Python 3.10."""
