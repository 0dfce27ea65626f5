# Sourced by ./dev: PyPI's CUDA build of torch, in build/cuda/venv/. The one in .env/ has no CUDA.

cuda=$PWD/build/cuda
cuda_packages=(torch==2.16.0 torchvision 'nvidia-cuda-crt==13.2.*' numpy scikit-learn cloudpickle
  tabulate tqdm wrapt xxhash psutil pytest pytest-timeout pytest-xdist)

create_cuda_environment() {
  echo "Downloading the CUDA build of torch (once; about 5 GB)..."
  python -m venv --clear "$cuda/venv"
  "$cuda/venv/bin/pip" install --quiet --no-compile "${cuda_packages[@]}"
}
once "$cuda" "$(python --version) ${cuda_packages[*]}" create_cuda_environment
build_module
unset PYTHONDONTWRITEBYTECODE
