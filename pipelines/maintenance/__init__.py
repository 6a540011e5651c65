"""Changes a dataset without converting rows: drops its partitions, or joins its small shards."""
