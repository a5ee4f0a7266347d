"""The schedules that kernels get unless the user gives one. They follow from how the loops walk memory.

`cpu` is for a few cores with vectors, with `products` and `winograd` as its parts. `gpu` is for work-groups.
"""
