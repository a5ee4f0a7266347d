"""The text form of a graph: printing it, and reading it back."""
