"""Other formats that training data is stored in. Each module has a function `trial` for the cases of the suite."""
