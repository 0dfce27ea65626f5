"""`ringloader run` runs a program as Python does."""

import sys
import zipapp

import pytest

PROGRAM = """
import atexit, pickle, sys, threading

class Net:
    pass

def save():
    print(type(pickle.loads(pickle.dumps(Net()))).__name__, sys.argv)

print(__name__, __file__, __package__, __spec__ and __spec__.name, sys.path[0])
atexit.register(save)
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
"""


@pytest.mark.parametrize(
    "target", [["package/train.py"], ["-m", "package.train"], ["-m", "package"], ["package.pyz"]]
)
def test_the_program_is_main_until_the_process_ends(run, monkeypatch, tmp_path, target):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    for name in ("train.py", "__main__.py"):
        (tmp_path / "package" / name).write_text(PROGRAM)
    zipapp.create_archive("package")
    plain = run([sys.executable, *target, "x"]).stdout
    assert plain.count("Net") == 2
    assert run([sys.executable, "-m", "ringloader", "run", *target, "x"]).stdout == plain
