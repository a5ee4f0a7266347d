"""The backends: what each can run, and how a node and a context become a function."""

from nnkit.backends.base import HOST, Backend
from nnkit.backends.context import Call, Context, Runner
