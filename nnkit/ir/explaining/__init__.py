"""Saying where a dim came from, why a node cannot run, and what would fix it."""
