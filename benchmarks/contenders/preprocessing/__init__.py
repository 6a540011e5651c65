"""The contenders of the suite preprocess."""
