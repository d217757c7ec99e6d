"""Classify images with a pretrained ResNet-18."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from tqdm import tqdm

import wengert as wg
from wengert import nn

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_MODEL = "microsoft/resnet-50"  # its configuration has the names of ImageNet's classes
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet's red, green and blue


def convolution(filters, size, stride=1):
    return nn.Conv2D(filters, size, stride=stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, filters, stride):
        self.conv1, self.bn1 = convolution(filters, 3, stride), nn.BatchNorm()
        self.conv2, self.bn2 = convolution(filters, 3), nn.BatchNorm()
        self.downsample = [convolution(filters, 1, stride), nn.BatchNorm()] if stride > 1 else []

    def forward(self, x):
        y = self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """ResNet-18, with attributes that are named as in the file of pretrained weights."""

    def __init__(self):
        self.conv1, self.bn1 = convolution(64, 7, 2), nn.BatchNorm()
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            [Block(filters, 1 if filters == 64 else 2), Block(filters, 1)] for filters in (64, 128, 256, 512)
        )
        self.fc = nn.Dense(1000)

    def forward(self, x):
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(x))), 3, stride=2, padding=1)
        for block in self.layer1 + self.layer2 + self.layer3 + self.layer4:
            x = block(x)
        return self.fc(x.mean((1, 2)))


def pretrained():
    model = ResNet18()
    state = wg.load(hf_hub_download(MODEL, "model.safetensors"))
    # The axis of output channels is first in PyTorch's weights, and last in wengert's.
    convert = lambda x: wg.permute_dims(x, (2, 3, 1, 0)) if x.ndim == 4 else x.T
    model.load_state_dict({name: convert(x) for name, x in state.items() if not name.endswith("num_batches_tracked")})
    return model.eval()


def read_image(path):
    """Return a center crop of the picture, as 224 by 224 pixels with values from 0 to 1."""
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (236, 236), Image.Resampling.BICUBIC)
    return np.asarray(square, np.float32)[6:-6, 6:-6] / 255


def draw(path, images, answers):
    figure = Figure(figsize=(9, 3 * len(images)), layout="constrained")
    for (left, right), image, answer in zip(
        figure.subplots(len(images), 2, squeeze=False), images, answers, strict=True
    ):
        left.imshow(image)
        left.axis("off")
        right.barh(range(len(answer)), [p for _, p in answer], tick_label=[name for name, _ in answer])
        right.set(xlabel="probability", xlim=(0, 1))
        right.invert_yaxis()
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", type=Path, help="by default a portrait that comes with Matplotlib")
    parser.add_argument("--picture", type=Path, default=Path("resnet.png"))
    options = parser.parse_args()

    paths = options.images or [Path(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))]
    try:
        images = list(map(read_image, paths))
    except OSError as error:
        sys.exit(str(error))
    model = pretrained()
    names = json.loads(Path(hf_hub_download(CLASS_NAMES_MODEL, "config.json")).read_text())["id2label"]
    classify = wg.jit(lambda image: wg.top_k(nn.softmax(model((image[None] - MEAN) / STD)[0]), 5))
    answers = []
    for image in tqdm(images, desc="classifying", unit="image"):
        with wg.no_grad():
            probabilities, classes = classify(image)
        labels = [names[str(n)].split(",")[0] for n in classes.tolist()]  # A name is a list of synonyms.
        answers.append(list(zip(labels, probabilities.tolist(), strict=True)))
    draw(options.picture, images[:12], answers[:12])
    print(f"saved {options.picture}")
    for path, answer in zip(paths, answers, strict=True):
        print(f"{path.name}:", ", ".join(f"{name} {p:.2f}" for name, p in answer))


if __name__ == "__main__":
    main()
