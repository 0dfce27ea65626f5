# Sourced by ./dev: runs PyPI's CUDA build of torch over the stand-ins for CUDA's runtime and driver
# in tests/support/cuda/. Torch's allocators, streams and pin thread are real, and the GPU is not.

source tools/cuda-environment.sh
# Preloaded, one library answers both torch's calls and ringloader's search for the driver.
c++ -std=c++20 -O1 -Wall -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$cuda/libcuda.so.1" \
  -isystem "$(compgen -G "$cuda/venv/lib/python*/site-packages/nvidia/cu13/include")" \
  -static-libstdc++ -Wl,--exclude-libs,ALL tests/support/cuda/*.cpp

cuda_python() { LD_PRELOAD=$cuda/libcuda.so.1 "$cuda/venv/bin/python" "$@"; }
if [[ ${1:-} == --bench ]]; then
  cuda_python benchmarks/gpu.py next
else
  cuda_python -m pytest tests/gpu/test_{gpu_programs,parity,stand_in}.py -m 'not kernels' "$@"
fi
