"""Tables, reference implementations and comparisons that several tests use."""
