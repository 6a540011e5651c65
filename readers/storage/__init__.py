"""Talks to file systems and object stores."""
