"""The suites for Spark, Beam and the driver of a large job."""
