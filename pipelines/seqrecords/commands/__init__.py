"""One module for each command, whose `main` takes the arguments and returns the exit code."""
