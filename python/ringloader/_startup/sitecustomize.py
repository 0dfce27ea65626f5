"""`ringloader run` puts this folder on PYTHONPATH, so that Pythons started by the script, such as
DDP ranks, are patched too."""

import importlib.machinery
import importlib.util
import os
import sys

if importlib.util.find_spec("ringloader"):  # The script may run another environment's Python.
    from ringloader._run import patch_for_run

    patch_for_run()

# This module has taken the place of any that the system or the user has.
_elsewhere = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _elsewhere)
if _hidden is not None and _hidden.loader is not None:
    _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
