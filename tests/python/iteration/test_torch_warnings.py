"""A filter that matches one of torch's warnings matches ours."""

import warnings

import pytest
import torch

import ringloader
from support import ours, theirs


class Understated(torch.utils.data.IterableDataset):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter(range(3))

    def __str__(self):
        return "understated"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [ringloader.DataLoader, ringloader.StatefulDataLoader])
def test_warnings_have_torchs_words_class_and_module(monkeypatch, kind, workers):
    def complain(_):
        warnings.warn("too many workers", stacklevel=2)

    def warnings_of(loader, silenced):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.filterwarnings("ignore", module=silenced)
            list(loader)  # It calls len() first.
            list(loader)
        found = {(str(one.message), one.category) for one in caught}
        return {one for one in found if one[1] is UserWarning}

    options = {"num_workers": workers, "pin_memory": True, "batch_size": None}
    stock, loader = theirs(Understated(), **options), ours(Understated(), kind=kind, **options)
    monkeypatch.setattr(torch.utils.data.DataLoader, "check_worker_number_rationality", complain)
    for silenced in ("no_such_module", "torch.utils.data.dataloader"):
        expected = warnings_of(stock, silenced)
        assert any("samples have been fetched" in text for text, _ in expected)
        assert warnings_of(loader, silenced) == expected
