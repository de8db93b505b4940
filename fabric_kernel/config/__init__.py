"""Targets and their options, `.fabric` files, profiles and settings."""
