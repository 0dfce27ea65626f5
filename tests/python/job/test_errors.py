"""Errors keep their class, and say what is wrong."""

import errno
import json
import pickle
import subprocess
import threading
import urllib.error

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

import ringloader
from support import Calls, linux_only, ours


class BadSample(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
        self.path, self.lock = path, threading.Lock()


class Missing(LookupError):
    def __init__(self, key):
        self.key = key

    def __str__(self):
        return f"no {self.key}"


def fail(index):
    if index == 0:
        raise subprocess.CalledProcessError(3, "ffmpeg")
    if index == 1:
        json.loads("{")
    if index == 2:
        b"\xff".decode()
    if index == 3:
        raise BadSample("a.png", "truncated")
    if index == 4:
        raise urllib.error.HTTPError("file:///a", 404, "Not Found", None, None)
    if index == 5:
        raise FileNotFoundError(errno.ENOENT, "gone", "a.png")
    raise Missing("key")


def test_an_exception_keeps_its_class_its_attributes_and_the_workers_traceback():
    iterator = iter(ours(Calls(fail, 7), num_workers=1))
    for kind, in_torch, name, value in [
        (subprocess.CalledProcessError, RuntimeError, "returncode", 3),
        (json.JSONDecodeError, RuntimeError, "pos", 1),
        (UnicodeDecodeError, RuntimeError, "object", b"\xff"),
        (BadSample, RuntimeError, "path", "a.png"),
        (urllib.error.HTTPError, RuntimeError, "code", 404),
        (FileNotFoundError, FileNotFoundError, "errno", errno.ENOENT),
        (Missing, Missing, "__class__", Missing),
    ]:
        with pytest.raises(kind, match=r"(?s)worker process 0.*Traceback.*in fail") as caught:
            next(iterator)
        assert isinstance(caught.value, in_torch)
        assert getattr(caught.value, name) == value
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)


@linux_only
def test_an_exception_of_a_local_class_keeps_it_under_fork():
    class Local(ValueError):
        pass

    def sample(index):
        class OnlyInTheWorker(Local):
            pass

        raise (Local, OnlyInTheWorker)[index]

    iterator = iter(ours(Calls(sample, 2), num_workers=1))
    for _ in range(2):
        with pytest.raises(Local):
            next(iterator)


def wrapped_collate(samples):
    return default_collate(samples)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("collate_fn", [None, wrapped_collate])
def test_unequal_shapes_are_named(workers, collate_fn):
    samples = [torch.zeros(3, 5), torch.zeros(3, 4), {"a": np.zeros(9000)}, {"a": np.zeros(2)}]
    samples += [torch.zeros(1), torch.zeros(7), [[1, 2, 3]], [[1]]]
    iterator = iter(ours(samples, batch_size=2, num_workers=workers, collate_fn=collate_fn))
    for one, other in [("3, 5", "3, 4"), (9000, 2), (1, 7)]:
        with pytest.raises(RuntimeError, match=rf"\[{one}\] at entry 0 and \[{other}\] at entry 1"):
            next(iterator)
    with pytest.raises(RuntimeError, match="should be of equal size") as caught:
        next(iterator)
    assert (
        "length 3 at entry 0 and length 1 at entry 1" in f"{caught.value}{caught.value.__cause__}"
    )


BAD_ARGUMENTS = [
    ("prefetch_factor", 2.5),
    ("prefetch_factor", 10**30),
    ("num_workers", 1.0),
    ("timeout", float("nan")),
    ("max_worker_restarts", 10**30),
    ("device", 2.5),
]


@pytest.mark.parametrize(("name", "value"), BAD_ARGUMENTS)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=rf"^{name} should be [^\n]*$"):
        ours(range(4), **{name: value})
    loader = ours(range(4))
    setattr(loader, name, value)
    with pytest.raises((TypeError, ValueError), match=rf"^{name} should be [^\n]*$"):
        iter(loader)


@pytest.mark.parametrize(("name", "value"), BAD_ARGUMENTS[:4])
def test_a_bad_argument_is_named_under_patch(name, value):
    with ringloader.patch(), pytest.raises((TypeError, ValueError), match=f"^{name} should be"):
        iter(ours(range(4), kind=torch.utils.data.DataLoader, **{name: value}))


def test_arguments_of_other_types_that_torch_takes_work():
    options = {"num_workers": np.int64(1), "prefetch_factor": np.int32(3), "in_order": 1}
    loader = ours(
        range(2), batch_size=None, timeout=np.float32(60), persistent_workers=1, **options
    )
    assert list(loader) == [0, 1]
