# Sourced by ./dev: the race and its control, the tests and the benchmark, on a real CUDA device.

if [[ ${1:-} == --installed ]]; then
  shift
else
  use_environment
  source tools/cuda-environment.sh
  PATH=$cuda/venv/bin:$PATH
fi

python - <<'PYTHON'
import importlib.util, sys

needed = {"ringloader": "ringloader", "torchvision": "torchvision", "sklearn": "scikit-learn"}
needed |= {"psutil": "psutil", "pytest_timeout": "pytest-timeout", "xdist": "pytest-xdist"}
if missing := [name for module, name in needed.items() if not importlib.util.find_spec(module)]:
    sys.exit(f"Install these first: pip install {' '.join(missing)}")
import ringloader, torch

if not torch.cuda.is_available():
    sys.exit(f"Torch {torch.__version__} finds no CUDA device, so nothing was tested.")
print("Testing", ringloader.__path__[0])
PYTHON

# Time on a GPU is short, so each part runs even if another has failed.
status=0
python -m ringloader check || status=1
python -m pytest --numprocesses auto --maxprocesses 8 tests/gpu/test_{gpu_programs,gpu,parity}.py \
  "$@" || status=1
python benchmarks/gpu.py || status=1
exit $status
