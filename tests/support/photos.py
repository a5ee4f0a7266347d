"""Real images for an ImageNet model: crops of the photos that scikit-image and scikit-learn ship with."""

from importlib.resources import files

import numpy as np

_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CALIBRATION = {
    "skimage.data": ("astronaut.png", "coffee.png", "motorcycle_left.png", "hubble_deep_field.jpg"),
    "sklearn.datasets.images": ("china.jpg",),
}
EVALUATION = {
    "skimage.data": ("chelsea.png", "rocket.jpg", "camera.png", "coins.png"),
    "sklearn.datasets.images": ("flower.jpg",),
}


def crops(photos, count, seed=0):
    """`count` normalised [1, 3, 224, 224] crops, of each photo in turn."""
    from PIL import Image

    paths = [files(package) / name for package, names in photos.items() for name in names]
    images, rng = [Image.open(path).convert("RGB") for path in paths], np.random.default_rng(seed)
    for index in range(count):
        image = images[index % len(images)]
        side = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(0, size - side + 1)) for size in image.size)
        pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side)), np.float32)
        yield np.ascontiguousarray(((pixels / 255 - _MEAN) / _STD).transpose(2, 0, 1)[None])
