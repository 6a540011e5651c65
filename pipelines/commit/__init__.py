"""Changes an output folder, so that it always holds either the old data or the new."""
