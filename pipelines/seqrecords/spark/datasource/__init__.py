"""The Spark data source for the formats tfrecord and tfrecords."""
