import gc

import pytest


@pytest.fixture(params=["direct", "staged"])
def route(request, monkeypatch):
    monkeypatch.setenv("RINGLOADER_PIN", request.param)
    return request.param


@pytest.fixture(autouse=True)
def no_pinned_garbage():
    """Torch's forked workers abort if they collect pinned tensors of their parent's."""
    gc.disable()
    yield
    gc.collect()
    gc.enable()
