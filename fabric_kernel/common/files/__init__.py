"""Scanning, watching, sending and receiving the files below one folder."""
