"""Primitives by family, each with its shape rule and gradient rule, and the array functions written in them."""
