"""Changes an output folder through its log, so that the result of many writers is that of some serial order."""
