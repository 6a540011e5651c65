"""Reads and decodes records with stock TensorFlow ops, so that no Python has to run."""
