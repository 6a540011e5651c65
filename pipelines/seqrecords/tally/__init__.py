"""Counts values and measures numbers, for analyze and describe."""
