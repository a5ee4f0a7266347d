"""Small models to learn with, written in plain JAX. They need no download, and their weights are random.

`nk.zoo.convnet()` is the graph. `nk.zoo.convnet.apply(params, image)` is the JAX function behind it, and
`nk.zoo.convnet.init()` gives its parameters; `nk.zoo.convnet(params)` is the graph with other ones.
"""

from nnkit.zoo.models import convnet, mlp, resnet, transformer

__all__ = ["convnet", "mlp", "resnet", "transformer"]
