"""The suites that measure how time and memory depend on the size and the shape of the data."""
