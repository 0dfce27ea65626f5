"""The draws that torchvision's steps make from torch's generator, without a new tensor for each."""

import torch


class Draws:
    """Each method calls the kernel of torch's that the expression in its docstring ends up in."""

    def __init__(self) -> None:
        with torch.inference_mode(False):  # Or they could be written only in that mode.
            self._real = torch.empty(1, dtype=torch.float32, device="cpu")
            self._whole = torch.empty(1, dtype=torch.int64, device="cpu")
        self._reals = memoryview(self._real.numpy())
        self._wholes = memoryview(self._whole.numpy())

    def fraction(self) -> float:
        """`torch.rand(1)`"""
        self._real.uniform_()
        return self._reals[0]

    def uniform(self, low: float, high: float) -> float:
        """`torch.empty(1).uniform_(low, high)`"""
        self._real.uniform_(low, high)
        return self._reals[0]

    def exp_of_uniform(self, low: float, high: float) -> float:
        """`torch.exp(torch.empty(1).uniform_(low, high))`"""
        self._real.uniform_(low, high).exp_()
        return self._reals[0]

    def up_to(self, largest: int) -> int:
        """`torch.randint(0, largest + 1, ())`"""
        self._whole.random_(0, largest + 1)
        return self._wholes[0]
