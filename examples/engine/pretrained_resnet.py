"""ResNet-18 with its ImageNet weights from the Hugging Face hub, which needs `pip install huggingface_hub pillow`.

It labels the pictures that you name, or else scikit-learn's two. `--quick` uses random weights and no download.
"""

import argparse

import numpy as np
from safetensors.numpy import load_file

import graphdl as gd
from graphdl import nn

MEAN, SPREAD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: gd.Tensor) -> gd.Tensor:
        return nn.relu(self.bn2(self.conv2(nn.relu(self.bn1(self.conv1(x))))) + self.downsample(x))


class ResNet18(nn.Module):
    def __init__(self, width: int = 64) -> None:
        def stage(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(Block(inputs, outputs, outputs // inputs), Block(outputs, outputs, 1))

        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1, self.layer2 = stage(width, width), stage(width, 2 * width)
        self.layer3, self.layer4 = stage(2 * width, 4 * width), stage(4 * width, 8 * width)
        self.fc = nn.Linear(8 * width, 1000)

    def forward(self, images: gd.Tensor) -> gd.Tensor:
        x = nn.max_pool2d(nn.relu(self.bn1(self.conv1(images))), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((1, 2)))


def download() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download

    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def pretrained() -> ResNet18:
    return ResNet18().load_torch_state_dict(download()).eval()


def read_pictures(paths: list[str]) -> np.ndarray:
    from PIL import Image, ImageOps

    pictures = [ImageOps.fit(Image.open(path).convert("RGB"), (224, 224)) for path in paths]
    return (np.array(pictures, "float32") / 255 - MEAN) / SPREAD


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="*")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.quick:
        net, names, images = ResNet18(width=4).eval(), ["noise"], gd.random.normal((1, 32, 32, 3)).numpy()
    else:
        from sklearn.datasets import load_sample_images

        names = options.pictures or load_sample_images().filenames
        net, images = pretrained(), read_pictures(names)
    with gd.no_grad():
        probabilities = gd.softmax(gd.compile(net)(images), -1).numpy()
    for name, row in zip(names, probabilities):
        print(name, *(f"ImageNet class {label} ({row[label]:.1%})" for label in np.argsort(-row)[:3]), sep="\n  ")


if __name__ == "__main__":
    main()
