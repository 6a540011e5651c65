"""The suites that time epochs, loops and single rows."""
