"""The `xla` backend: neighbouring nodes become one function that JAX compiles. Start at `backend.py`."""
