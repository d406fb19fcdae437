"""Layers and losses, with PyTorch's names. Examples are rows, so a layer is x @ weight + bias."""

from .activations import ReLU, relu
from .layers import Dropout, Linear, Sequential, dropout
from .losses import cross_entropy
from .module import Module

__all__ = ["Dropout", "Linear", "Module", "ReLU", "Sequential", "cross_entropy", "dropout", "relu"]
