"""Gives records, Parquet and tables one interface: `base.Source`."""
