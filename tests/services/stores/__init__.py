"""Servers for S3, GCS and Azure on loopback, and a proxy that delays or fails their requests."""
