"""Puts the rows of a source in order, and makes batches of them."""
