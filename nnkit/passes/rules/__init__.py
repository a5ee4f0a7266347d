"""The built-in rules, one module per family. Importing this package registers them all."""

from nnkit.passes.rules import affine, cleanup, folding, no_ops
