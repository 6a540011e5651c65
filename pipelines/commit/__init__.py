"""Changes an output folder so that it always contains either the old data or the new data."""
