"""Helpers for the tests of vocabularies and scaling."""
