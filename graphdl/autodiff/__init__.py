"""Reverse-mode gradients: one walk back along the tape (`walk.py`), and the functions built on it."""
