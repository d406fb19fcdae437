"""Multi-head attention and the transformer's encoder layer, with PyTorch's arguments and names of weights."""

import math
from collections.abc import Callable
from typing import Any

from .. import random
from ..base.errors import located
from ..core import Operand, Tensor, Variable, asarray
from ..eager.functions import moveaxis, reshape
from ..ops.creation import arange, zeros
from ..ops.elementwise import where
from . import init
from .activations import gelu, relu
from .attention import exponentials, scaled_dot_product_attention
from .layers import Dropout, Linear, _drop_probability, _linear, dropout
from .module import Module
from .normalization import LayerNorm

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": relu, "gelu": gelu}


class MultiheadAttention(Module):
    """Attention with learned projections: `output, weights = attention(query, key, value)`.

    It has neither `add_bias_kv` nor `add_zero_attn` of PyTorch's.

    Parameters
    ----------
    embed_dim : int
        The number of features of a query and of the output.
    num_heads : int
        The number of heads, into which those features must divide.
    dropout : float
        The probability of dropping an attention weight in training.
    bias : bool
        Whether the projections have biases.
    kdim, vdim : int, optional
        The number of features of a key and of a value, by default `embed_dim`.
    batch_first : bool
        Whether inputs are (batch, length, features), in place of (length, batch, features). A single sequence is
        always (length, features).
    device, dtype, generator
        As in `Linear`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = "float32",
        generator: random.Generator | None = None,
    ) -> None:
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise self._error(f"embed_dim={embed_dim} must divide into num_heads={num_heads}")
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, _drop_probability(dropout)
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.batch_first, self.generator = bool(batch_first), generator

        def drawn(rows: int, columns: int) -> Variable:
            return init.xavier_uniform_(Variable(zeros((rows, columns), dtype), device=device), generator=generator)

        self.in_proj_weight = drawn(embed_dim, 3 * embed_dim) if self.kdim == self.vdim == embed_dim else None
        if self.in_proj_weight is None:
            self.q_proj_weight = drawn(embed_dim, embed_dim)
            self.k_proj_weight = drawn(self.kdim, embed_dim)
            self.v_proj_weight = drawn(self.vdim, embed_dim)
        self.in_proj_bias = Variable(zeros(3 * embed_dim, dtype), device=device) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype, generator=generator)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _error(self, message: str) -> Exception:
        return located(ValueError, f"MultiheadAttention: {message}")

    def _from_torch(self, name: str, value: Tensor) -> Tensor:
        return value.T if name.endswith("_proj_weight") else value

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output for each query, and the attention weights.

        Parameters
        ----------
        query, key, value : arrays
            For self-attention, pass the same one three times.
        key_padding_mask : array of shape (batch, keys), optional
            Booleans that are true where a key is *hidden*, or floats to add to the scores.
        need_weights : bool
            If false, the weights are None. That is faster, and long sequences then need far less memory.
        attn_mask : array of shape (queries, keys) or (batch * heads, queries, keys), optional
            A mask of the same kind, for each pair.
        average_attn_weights : bool
            Whether the weights that are returned are averaged over the heads.
        is_causal : bool
            Whether query i sees no key after key i. It needs no mask.
        """
        q, k, v = self._heads(query, key, value)
        mask = self._mask(q, k, key_padding_mask, attn_mask)
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            terms, totals = exponentials(q, k, mask, arange(q.shape[-2])[:, None] if is_causal else None)
            terms = dropout(terms, p, generator=self.generator)
            mixed, weights = terms @ v / totals, terms / totals
            weights = weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, p, is_causal, generator=self.generator)
        mixed = moveaxis(mixed, -2, self._length_axis(mixed.ndim - 1))
        return self.out_proj(reshape(mixed, (*mixed.shape[:-2], self.embed_dim))), weights

    def _length_axis(self, rank: int) -> int:
        return int(self.batch_first and rank == 3)

    def _heads(self, *inputs: Any) -> list[Tensor]:
        """The projections of query, key and value, each as ([batch,] heads, length, size)."""
        packed, bias, name = self.in_proj_weight, self.in_proj_bias, "MultiheadAttention"
        thirds = [slice(i * self.embed_dim, (i + 1) * self.embed_dim) for i in range(3)]
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            together = _linear(inputs[0], packed, bias, name)
            projections = [together[..., third] for third in thirds]
        else:
            weights: list[Any] = (
                [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
                if packed is None
                else [packed[:, third] for third in thirds]
            )
            biases = [None if bias is None else bias[third] for third in thirds]
            projections = [_linear(*operands, name) for operands in zip(inputs, weights, biases)]
        if {x.ndim for x in projections} not in ({2}, {3}):
            raise self._error(f"the inputs must all have 2 axes or all 3, not {[x.ndim for x in projections]}")
        axis, split = self._length_axis(projections[0].ndim), (self.num_heads, self.embed_dim // self.num_heads)
        q, k, v = (moveaxis(reshape(x, (*x.shape[:-1], *split)), axis, -2) for x in projections)
        if k.shape != v.shape or q.shape[:-2] != k.shape[:-2]:
            raise self._error(
                f"inputs of shapes {[asarray(x).shape for x in inputs]} must share their batch, and key and value "
                f"their length, which with batch_first={self.batch_first} is axis {axis}"
            )
        return [q, k, v]

    def _mask(self, q: Tensor, k: Tensor, padding: Operand | None, pairs: Operand | None) -> Tensor | None:
        """Both masks as one that is added to the scores."""
        batch, grid, masks = q.shape[:-3], (q.shape[-2], k.shape[-2]), []
        if padding is not None:
            if (padding := asarray(padding)).shape != (*batch, grid[1]):
                raise self._error(f"key_padding_mask must have shape {(*batch, grid[1])}, not {padding.shape}")
            masks.append(padding[..., None, None, :])
        if pairs is not None:
            each = (math.prod(q.shape[:-2]), *grid)
            if (pairs := asarray(pairs)).shape not in (grid, each):
                raise self._error(f"attn_mask must have shape {grid} or {each}, not {pairs.shape}")
            masks.append(pairs if pairs.ndim == 2 else reshape(pairs, (*q.shape[:-2], *grid)))
        if any(x.dtype.kind not in "bf" for x in masks):
            raise located(TypeError, "MultiheadAttention: a mask holds booleans, true where hidden, or floats to add")
        terms = [where(x, asarray(-math.inf, q.dtype), 0) if x.dtype.kind == "b" else x for x in masks]
        return sum(terms[1:], terms[0]) if terms else None


class TransformerEncoderLayer(Module):
    """A block of a transformer: self-attention and then a two-layer network, each added to its input.

    Parameters
    ----------
    d_model, nhead : int
        The number of features, and of attention heads.
    dim_feedforward : int
        The width of the network's hidden layer.
    dropout : float
        The probability of dropping, in the attention and after each part.
    activation : "relu", "gelu" or a function
        That of the hidden layer.
    layer_norm_eps : float
        The `eps` of the two `LayerNorm` layers.
    batch_first : bool
        As in `MultiheadAttention`.
    norm_first : bool
        Whether to normalise the input of each part, in place of the sum after it.
    bias, device, dtype, generator
        As in `Linear`.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = "float32",
        *,
        generator: random.Generator | None = None,
    ) -> None:
        if isinstance(activation, str) and activation not in _ACTIVATIONS:
            raise located(ValueError, f"activation must be 'relu', 'gelu' or a function, not {activation!r}")
        made: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, batch_first=batch_first, generator=generator, **made
        )
        self.linear1 = Linear(d_model, dim_feedforward, generator=generator, **made)
        self.linear2 = Linear(dim_feedforward, d_model, generator=generator, **made)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **made) for _ in range(2))
        self.dropout, self.dropout1, self.dropout2 = (Dropout(dropout, generator) for _ in range(3))
        self.activation = _ACTIVATIONS[activation] if isinstance(activation, str) else activation
        self.norm_first = bool(norm_first)

    def forward(
        self,
        src: Operand,
        src_mask: Operand | None = None,
        src_key_padding_mask: Operand | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Apply the block to `src`.

        `src_mask`, `src_key_padding_mask` and `is_causal` are the masks of `MultiheadAttention.forward`.
        """

        def attended(x: Tensor) -> Tensor:
            return self.dropout1(self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0])

        def fed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        x = asarray(src, self.linear1.weight.dtype)
        for part, norm in (attended, self.norm1), (fed_forward, self.norm2):
            x = x + part(norm(x)) if self.norm_first else norm(x + part(x))
        return x
