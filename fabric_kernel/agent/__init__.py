"""All that runs inside a sandbox. Python 3.10+, and nothing from the rest of Fabric."""
