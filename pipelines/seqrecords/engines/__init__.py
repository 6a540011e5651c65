"""The local engine, and the choice among the engines."""
