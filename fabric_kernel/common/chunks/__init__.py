"""Content-addressed chunks: their addresses, the pack files that hold them, and their form on the link."""
