"""What a conversion does to the datasets that are there: its modes, repeated input, and resuming."""
