"""A transformer that learns a text character by character, and then writes more of it in one compiled call.

It reads the file that you name, or else the manual that comes with Python. `--quick` trains a tiny one for a moment.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import trange

import graphdl as gd
from graphdl import nn, optim

BATCH = 16


class Writer(nn.Module):
    def __init__(self, characters: int, context: int, width: int, depth: int) -> None:
        self.characters, self.places = nn.Embedding(characters, width), nn.Embedding(context, width)
        for table in self.characters, self.places:
            nn.init.normal_(table.weight, std=0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, characters))

    def forward(self, text: gd.Tensor) -> gd.Tensor:
        x = self.characters(text) + self.places.weight
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(x)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", nargs="?", type=Path)
parser.add_argument("--steps", type=int, default=1500)
parser.add_argument("--quick", action="store_true")
options = parser.parse_args()
steps, context, width, depth = (20, 16, 16, 1) if options.quick else (options.steps, 64, 96, 2)

text = options.file.read_text("utf-8") if options.file else "\n".join(topics.values())
alphabet, codes = np.unique(list(text), return_inverse=True)
if len(codes) <= 20 * context:
    parser.error(f"the text must be longer than {20 * context} characters")
training, held_out = np.split(codes, [len(codes) * 9 // 10])

gd.random.seed(0)
rng, net = np.random.default_rng(0), Writer(len(alphabet), context, width, depth)
opt = optim.AdamW(net.parameters(), lr=4e-3)
schedule = optim.lr_scheduler.CosineAnnealingLR(opt, T_max=steps)


def passages(codes: np.ndarray, count: int) -> np.ndarray:
    return codes[rng.integers(len(codes) - context, size=(count, 1)) + np.arange(context + 1)]


def surprise(batch: gd.Tensor) -> gd.Tensor:
    return nn.cross_entropy(net(batch[:, :-1]), batch[:, 1:])


@gd.compile
def step(batch: gd.Tensor) -> None:
    surprise(batch).backward()
    opt.step()
    schedule.step()


@gd.compile
def write(prompt: gd.Tensor) -> gd.Tensor:
    """The window of characters slides along and keeps its shape, so the whole loop is one program."""

    def next_character(window: gd.Tensor, _: None) -> tuple[gd.Tensor, gd.Tensor]:
        drawn = gd.random.categorical(logits=net(window)[-1] / 0.7)
        return gd.concat([window[1:], drawn[None]]), drawn

    return gd.scan(next_character, prompt, length=400)[1]


for _ in trange(steps, unit="step"):
    step(passages(training, BATCH))
with gd.no_grad():
    bits = surprise(gd.asarray(passages(held_out, 8 * BATCH))).item() / math.log(2)
    print(f"{bits:.2f} bits a character on held-out text, against {math.log2(len(alphabet)):.2f} by chance\n")
    print(text[:context], *alphabet[write(codes[:context]).numpy()], sep="")
