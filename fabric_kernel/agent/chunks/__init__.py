"""Content-addressed chunks inside a sandbox. The host shares the pack format and the hashing."""
