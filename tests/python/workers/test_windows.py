"""What only Windows does. tools/windows-tests.txt lists the other tests that run under Wine."""

import ctypes
import sys

import pytest

from ringloader import _core

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")

ERROR_INVALID_PARAMETER = 87


def test_an_os_error_has_its_winerror():
    with pytest.raises(OSError, match="ringloader could not open") as caught:
        _core.Segment.open(0x7FFFFFF0, 4, 4096)
    assert caught.value.winerror == ERROR_INVALID_PARAMETER
    assert caught.value.errno == ctypes.WinError(ERROR_INVALID_PARAMETER).errno


# On a console of its own, so that its Ctrl-C reaches its worker and no other process.
INTERRUPTED = """
    import ctypes, threading
    import psutil
    from support import *

    def sample(index):
        time.sleep(1000 * index)
        return index

    if __name__ == "__main__":
        kernel = ctypes.windll.kernel32
        kernel.FreeConsole()
        assert kernel.AllocConsole()
        kernel.SetConsoleCtrlHandler(None, False)
        with ours(Calls(sample, 4), num_workers=1) as loader:
            batches = iter(loader)
            next(batches)
            worker = psutil.Process(batches._workers[0].pid)
            threading.Timer(0.5, kernel.GenerateConsoleCtrlEvent, (0, 0)).start()
            with pytest.raises(KeyboardInterrupt):
                next(batches)
            assert worker.is_running()
        worker.wait(60)
"""


def test_ctrl_c_interrupts_the_loop_and_not_its_worker(run):
    assert "Traceback" not in run(INTERRUPTED).stderr
