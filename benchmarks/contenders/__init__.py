"""The code that is timed. Each function runs in a child process, takes options from JSON, and returns a `Trial`."""
