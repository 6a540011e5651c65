"""Servers, clusters and other processes that tests start on loopback."""
