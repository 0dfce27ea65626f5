"""Runs the steps of torchvision and timm in the engine's kernels, with the same results.

Start at `seam.py`. It and `findings.py` are always imported. The other modules import Pillow, so
they are loaded only once a dataset uses torchvision.
"""
