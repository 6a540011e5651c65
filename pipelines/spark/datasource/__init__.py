"""The formats tfrecord and tfrecords for Spark."""
