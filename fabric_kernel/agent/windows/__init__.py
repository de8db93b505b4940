"""What the agent does otherwise on Windows, where it serves only the `subprocess` provider."""
