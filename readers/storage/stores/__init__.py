"""Sends requests to file systems and object stores, and tries them again when they fail."""
