"""Reads records whose keys or lists differ from the columns, as those of TFDS do, and those that a user folds."""
