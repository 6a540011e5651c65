"""Divides the input into tasks, and converts them to shards."""
