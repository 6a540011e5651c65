"""Reads and compresses TFRecord files."""
