"""The work of the commands `describe`, `verify` and `restore`."""
