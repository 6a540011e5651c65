"""--shuffle: what comes before and after an engine moves the encoded records."""
