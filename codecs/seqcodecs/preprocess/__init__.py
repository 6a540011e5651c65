"""Vocabularies and scaling: the preprocessor and its file."""
