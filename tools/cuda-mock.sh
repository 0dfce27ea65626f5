# Sourced by ./dev: runs PyPI's CUDA build of torch over the stand-ins for CUDA's runtime and driver
# in tests/support/cuda/. Torch's allocators, streams and pin thread are real, and the GPU is not.

mock=$PWD/build/cuda-mock
packages=(torch==2.16.0 'nvidia-cuda-crt==13.2.*' numpy cloudpickle tabulate tqdm wrapt xxhash
  psutil pytest pytest-timeout)

create_cuda_environment() {
  echo "Downloading the CUDA build of torch (once; about 5 GB)..."
  python -m venv --clear "$mock/venv"
  "$mock/venv/bin/pip" install --quiet --no-compile "${packages[@]}"
}
once "$mock" "$(python --version) ${packages[*]}" create_cuda_environment

build_module
# Preloaded, one library answers both torch's calls and ringloader's search for the driver.
c++ -std=c++20 -O1 -Wall -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$mock/libcuda.so.1" \
  -isystem "$(compgen -G "$mock/venv/lib/python*/site-packages/nvidia/cu13/include")" \
  -static-libstdc++ -Wl,--exclude-libs,ALL tests/support/cuda/*.cpp

unset PYTHONDONTWRITEBYTECODE
cuda_python() { LD_PRELOAD=$mock/libcuda.so.1 "$mock/venv/bin/python" "$@"; }
if [[ ${1:-} == --bench ]]; then
  cuda_python benchmarks/gpu.py next
else
  cuda_python -m pytest tests/gpu/test_{parity,stand_in}.py "$@"
fi
