"""Describes what a conversion has to do: its options, its transform and the spec that it must write."""
