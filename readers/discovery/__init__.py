"""Decides which files of a source are its data. `load`, the commands, conversions and Spark all ask `discover`."""
