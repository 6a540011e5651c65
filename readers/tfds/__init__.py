"""Reads the folders that TensorFlow Datasets (TFDS) writes, without TFDS."""
