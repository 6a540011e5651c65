"""Conversions in Spark and Beam, and the driver of a large job."""
