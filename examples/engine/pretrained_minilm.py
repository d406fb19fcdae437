"""Sentence embeddings from all-MiniLM-L6-v2, which needs `pip install huggingface_hub tokenizers`.

It prints how alike the first sentence is to each of the others. `--quick` uses random weights and no download.
"""

import argparse

import numpy as np
from safetensors.numpy import load_file

import graphdl as gd
from graphdl import nn

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A cat sleeps on the sofa.", "The kitten is having a nap on the couch.", "Interest rates rose in May."]

TABLES = {"words": "word_embeddings", "places": "position_embeddings", "kinds": "token_type_embeddings"}
PARTS = {"self_attn.out_proj": "attention.output.dense", "norm1": "attention.output.LayerNorm"}
PARTS |= {"linear1": "intermediate.dense", "linear2": "output.dense", "norm2": "output.LayerNorm"}


class MiniLM(nn.Module):
    def __init__(self, width: int = 384, depth: int = 6) -> None:
        self.words, self.places, self.kinds = (nn.Embedding(rows, width) for rows in (30522, 512, 2))
        self.norm = nn.LayerNorm(width, 1e-12)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 12, 4 * width, 0.1, "gelu", 1e-12, batch_first=True) for _ in range(depth)
        )

    def forward(self, tokens: gd.Tensor, is_padding: gd.Tensor) -> gd.Tensor:
        x = self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]] + self.kinds.weight[0])
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        total = gd.where(is_padding[..., None], 0, x).sum(1)
        return total / gd.sqrt((total**2).sum(1, keepdims=True))


def download() -> dict[str, np.ndarray]:
    """The file's arrays, under the names that PyTorch's own encoder layer would give them."""
    from huggingface_hub import hf_hub_download

    file = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    arrays = {f"{ours}.weight": file[f"embeddings.{theirs}.weight"] for ours, theirs in TABLES.items()}
    for kind in "weight", "bias":
        arrays[f"norm.{kind}"] = file[f"embeddings.LayerNorm.{kind}"]
        for i in range(6):
            thirds = [file[f"encoder.layer.{i}.attention.self.{name}.{kind}"] for name in ("query", "key", "value")]
            arrays[f"layers.{i}.self_attn.in_proj_{kind}"] = np.concatenate(thirds)
            for ours, theirs in PARTS.items():
                arrays[f"layers.{i}.{ours}.{kind}"] = file[f"encoder.layer.{i}.{theirs}.{kind}"]
    return arrays


def pretrained() -> MiniLM:
    return MiniLM().load_torch_state_dict(download()).eval()


def tokenize(sentences: list[str]) -> np.ndarray:
    """One row of tokens a sentence, padded with zeros to the longest."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    return np.array([encoded.ids for encoded in tokenizer.encode_batch(sentences)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if options.quick:
        net = MiniLM(width=12, depth=1).eval()
        tokens = np.array([[*text.encode()[:48].ljust(48, b"\0")] for text in options.sentences])
    else:
        net, tokens = pretrained(), tokenize(options.sentences)
    with gd.no_grad():
        vectors = gd.compile(net)(tokens, tokens == 0).numpy()
    for sentence, vector in zip(options.sentences, vectors):
        print(f"{vector @ vectors[0]:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
