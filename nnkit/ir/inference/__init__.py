"""Lowering a graph and inferring its shapes. All of it is one walk, in `rebuilding`."""
