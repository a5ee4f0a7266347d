"""Fewer bits: graphs that compute nearly the same with smaller numbers."""
