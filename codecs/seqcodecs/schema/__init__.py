"""Inspects, transforms and unifies Arrow types and schemas."""
