"""Converts between Columns and serialized records, with the native codec."""
