"""Packing, and batches by a budget."""
