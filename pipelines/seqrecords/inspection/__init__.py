"""Implements the commands `describe`, `verify` and `restore`."""
