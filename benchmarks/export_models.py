"""Export reference models with PyTorch, unoptimised and with symbolic sizes. `fetch_models` runs this."""

import sys
from pathlib import Path

import torch
import transformers


class Logits(torch.nn.Module):
    """A Hugging Face model with one tensor in and one out."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        options = {} if x.is_floating_point() else {"use_cache": False}
        return self.model(x, **options).logits


def untrained_mobilenet():
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    # With the default BatchNorm statistics the signal dies out, so they are taken from one batch.
    for norm in (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return model


def export(name, path):
    if name == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        feed, example, symbols = "input_ids", torch.randint(1, 1000, (2, 16)), ["batch", "seq"]
    else:
        pretrained = transformers.AutoModelForImageClassification.from_pretrained
        model = untrained_mobilenet() if name == "mobilenet" else pretrained("microsoft/resnet-50")
        feed, example, symbols = "pixel_values", torch.randn(2, 3, 224, 224), ["batch"]
    ends = {"input_names": [feed], "output_names": ["logits"], "dynamic_shapes": (dict(enumerate(symbols)),)}
    torch.onnx.export(Logits(model).eval(), (example,), path, optimize=False, external_data=False, **ends)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        export(name, Path(sys.argv[1]) / f"{name}.onnx")
