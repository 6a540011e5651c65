"""Makes sources from other sources: selected rows, windows and mixes."""
