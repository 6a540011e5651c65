"""Other formats that training data is stored in, each read by its own library."""
