"""Reads TFRecord files, Parquet files and Tables through one interface, `base.Source`."""
