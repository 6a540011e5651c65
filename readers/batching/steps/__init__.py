"""Decides which rows each step takes: the next ones in order, those of a bucket, or those that fit a budget."""
