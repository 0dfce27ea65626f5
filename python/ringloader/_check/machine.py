"""The facts about a machine that bear on loading."""

import importlib.metadata
import multiprocessing
import os
import platform
import shutil
import sys
from collections.abc import Iterator

import torch

from .. import __version__, _core
from .._diagnosis.measure import usable_cores


def _version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _count(count: int) -> str:
    return f"{count:,}"


def _limits() -> Iterator[str]:
    if sys.platform == "win32":
        yield f"{_size(_core.spare_private_memory())} left to commit"
        return
    import resource

    for name, limit, show in [
        ("address space", resource.RLIMIT_AS, _size),
        ("locked memory", resource.RLIMIT_MEMLOCK, _size),
        ("open files", resource.RLIMIT_NOFILE, _count),
    ]:
        value = resource.getrlimit(limit)[0]
        yield f"{name} {'unlimited' if value == resource.RLIM_INFINITY else show(value)}"
    if os.path.isdir("/dev/shm"):
        yield f"/dev/shm {_size(shutil.disk_usage('/dev/shm').free)} free"


def _gpus() -> str:
    if not torch.cuda.is_available():
        return "none"
    names = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    return f"{', '.join(names)} (torch is built for CUDA {torch.version.cuda})"


def facts() -> Iterator[tuple[str, str]]:
    yield "ringloader", __version__
    yield "Python", f"{platform.python_version()} ({platform.python_implementation()})"
    yield "torch", torch.__version__
    for package in ("NumPy", "torchvision", "Pillow"):
        yield package, _version_of(package)
    yield "system", platform.platform()
    default, *others = multiprocessing.get_all_start_methods()
    yield "start methods", ", ".join([f"{default} (the default)", *others])
    yield "cores", f"{usable_cores()} usable, of {os.cpu_count()}"
    yield "memory", f"{_size(_core.available_memory())} available, within any container's limit"
    yield "limits", ", ".join(_limits())
    ours = [f"{name}={os.environ[name]}" for name in os.environ if name.startswith("RINGLOADER_")]
    yield "settings", ", ".join(sorted(ours)) or "none"
    yield "GPU", _gpus()
