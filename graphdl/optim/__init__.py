"""Optimisers, with PyTorch's names and update rules."""

from .optimizer import Optimizer
from .rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
