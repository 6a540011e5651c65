"""Other tools that write or read records, and the helpers that they need."""
