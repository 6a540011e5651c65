"""Orders a source's rows and makes batches of them."""
