"""What the Spark and Beam engines share."""
