"""The proof of the CUDA backend that needs no GPU."""
