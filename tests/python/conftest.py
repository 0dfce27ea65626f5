import contextlib
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

# A shell starts a background job with Ctrl-C ignored, and the tests' programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

complete_openmp_files = set()


def remove_empty_openmp_files():
    """A process that is killed while LLVM's OpenMP registers it leaves an empty file, and the next
    process with its id would abort."""
    for entry in (
        os.scandir("/dev/shm") if sys.platform == "linux" and os.path.isdir("/dev/shm") else ()
    ):
        if entry.inode() in complete_openmp_files:
            continue
        if name := re.fullmatch(r"__KMP_REGISTERED_LIB_(\d+)(_\d+)?", entry.name):
            with contextlib.suppress(OSError):
                if Path(entry).read_bytes().strip(b"\0"):
                    complete_openmp_files.add(entry.inode())
                elif not psutil.pid_exists(int(name[1])):
                    os.unlink(entry)


@pytest.fixture(autouse=True)
def no_empty_openmp_files():
    remove_empty_openmp_files()  # The C++ tests kill workers too.
    yield
    remove_empty_openmp_files()


@pytest.fixture
def script(tmp_path):
    """Writes a program that can import the tests' helpers, and returns its command."""

    def write(source, name="program.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return [sys.executable, str(path)]

    return write


@pytest.fixture
def environment(request):
    helpers = [str(Path(__file__).parent), str(request.path.parent)]
    path = [*helpers, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


@pytest.fixture
def run(script, environment):
    """Runs a program, given as source or as a command, and checks that it succeeds."""

    def run(program, check=True):
        command = script(program) if isinstance(program, str) else program
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    return run
