"""Changes a dataset without converting rows: drops its partitions, deletes rows, or joins its small shards."""
