"""Train the small convolutional network in digits.onnx, and save a held-out image as seven.png.

    pip install torch onnx scikit-learn pillow && python examples/digits/train.py

The data is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998), from the
UCI Machine Learning Repository, as scikit-learn ships it: 1,797 images of 8 by 8 pixels.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

FOLDER = Path(__file__).parent
HELD_OUT = 297
EPOCHS = 30
BATCH = 50


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    model = network()
    train(model, images[:-HELD_OUT], labels[:-HELD_OUT])

    classifier = nn.Sequential(model, nn.Softmax(dim=1)).eval()
    images, labels = images[-HELD_OUT:], labels[-HELD_OUT:]
    right = int((classifier(images).argmax(1) == labels).sum())
    print(f"{right} of {HELD_OUT} held-out images are classified correctly")

    torch.onnx.export(
        classifier,
        (images[:1],),
        FOLDER / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    seven = images[labels == 7][0, 0].numpy()
    Image.fromarray(np.round(seven * 255).astype(np.uint8)).save(FOLDER / "seven.png")


if __name__ == "__main__":
    main()
