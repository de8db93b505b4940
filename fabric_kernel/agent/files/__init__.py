"""Scanning, watching and moving files. The host runs this same code on its side."""
