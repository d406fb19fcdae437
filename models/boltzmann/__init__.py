"""Restricted Boltzmann machines and deep belief networks."""

from .rbm import RBM

__all__ = ["RBM"]
