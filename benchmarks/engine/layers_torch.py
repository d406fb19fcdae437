"""The pretrained models of `layers.py` in PyTorch, and exported from there to ONNX Runtime."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn
from torch._inductor import config
from torch.nn import functional


class MiniLM(nn.Module):
    def __init__(self, arrays: dict[str, Tensor]) -> None:
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(rows, 384) for rows in (30522, 512, 2))
        self.norm = nn.LayerNorm(384, 1e-12)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(384, 12, 1536, 0.1, "gelu", 1e-12, batch_first=True) for _ in range(6)
        )
        self.load_state_dict(arrays)

    def forward(self, tokens: Tensor, is_padding: Tensor) -> Tensor:
        x = self.norm(self.words(tokens) + self.places.weight[: tokens.shape[1]] + self.kinds.weight[0])
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=is_padding)
        return functional.normalize(torch.where(is_padding[..., None], 0, x).sum(1))


class ResNet18(nn.Module):
    """With each batch norm folded into its convolution, and the channels last in memory."""

    def __init__(self, arrays: dict[str, Tensor]) -> None:
        super().__init__()
        self.arrays, self.folded = arrays, {}
        for name in (name.removesuffix(".weight") for name, x in arrays.items() if x.ndim == 4):
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            mean, variance, scale, shift = (
                arrays[f"{norm}.{x}"] for x in ("running_mean", "running_var", "weight", "bias")
            )
            w, b = nn.utils.fuse_conv_bn_weights(arrays[f"{name}.weight"], None, mean, variance, 1e-5, scale, shift)
            self.folded[name] = w.detach().contiguous(memory_format=torch.channels_last), b.detach()

    def convolved(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, bias = self.folded[name]
        return functional.conv2d(x, weight, bias, stride, int(weight.shape[-1]) // 2)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.convolved("conv1", images, 2).relu_(), 3, 2, 1)
        for block in (f"layer{stage}.{i}" for stage in range(1, 5) for i in range(2)):
            stride = 2 if f"{block}.downsample.0" in self.folded else 1
            y = self.convolved(f"{block}.conv2", self.convolved(f"{block}.conv1", x, stride).relu_())
            x = y.add_(self.convolved(f"{block}.downsample.0", x, 2) if stride > 1 else x).relu_()
        return functional.linear(x.mean((2, 3)), self.arrays["fc.weight"], self.arrays["fc.bias"])


def prepare(
    name: str, arrays: dict[str, np.ndarray], given: tuple[np.ndarray, ...], contender: str
) -> Callable[[], Any]:
    net = (MiniLM if name == "minilm" else ResNet18)({key: torch.from_numpy(x) for key, x in arrays.items()}).eval()
    inputs = tuple(torch.from_numpy(x).permute(0, 3, 1, 2) if x.ndim == 4 else torch.from_numpy(x) for x in given)
    if contender != "onnxruntime":
        config.freezing = True  # lets torch.compile pack the weights once
        run = torch.compile(net) if contender == "torch.compile" else net
        return torch.inference_mode()(lambda: run(*inputs).numpy())
    file, options = io.BytesIO(), onnxruntime.SessionOptions()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, inputs, file, dynamo=False)  # type: ignore[arg-type]
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file.getvalue(), options)
    feed = {slot.name: x.contiguous().numpy() for slot, x in zip(session.get_inputs(), inputs)}
    return lambda: session.run(None, feed)[0]
