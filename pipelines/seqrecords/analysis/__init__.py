"""Fits a preprocessor: counts values and measures numbers in one pass, on any engine."""
