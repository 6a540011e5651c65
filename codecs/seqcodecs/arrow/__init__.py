"""Converts between Arrow arrays and Columns."""
