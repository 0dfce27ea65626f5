# Sourced by ./dev: runs the tests of the image steps with other versions of Pillow and torchvision.
# Its arguments choose among the cases, and by default it runs all of them.

versions=$PWD/build/image-versions
helpers=(cloudpickle tabulate tqdm wrapt xxhash psutil pytest pytest-timeout timm)
declare -A cases=(
  [pillow-10]='pillow==10.*'
  [pillow-11]='pillow==11.*'
  [pillow-12]='pillow==12.*'
  [pillow-13]='pillow==13.*'
  [torchvision-oldest]='torch==2.6.0 torchvision==0.21.0 numpy==2.2.*'
  [torchvision-newest]='torch==2.16.0 torchvision==0.29.2 numpy'
)

# A Pillow goes in front of the environment's. A torchvision needs its own torch, and so a venv.
install_case() {
  local packages
  read -ra packages <<<"${cases[$name]}"
  rm -rf "${versions:?}/$name"
  if [[ $name == pillow-* ]]; then
    python -m pip install --quiet --no-deps --target "$versions/$name" "${packages[@]}"
  else
    echo "Downloading the CUDA build of torch for $name (once; about 5 GB)..."
    python -m venv "$versions/$name"
    "$versions/$name/bin/pip" install --quiet --no-compile "${packages[@]}" "${helpers[@]}"
  fi
}

names=("$@")
(($#)) || mapfile -t names < <(printf '%s\n' "${!cases[@]}" | sort)
build_module
export RINGLOADER_IMAGE_RECIPES=${RINGLOADER_IMAGE_RECIPES:-300}
for name in "${names[@]}"; do
  [[ -v cases[$name] ]] || { echo "The cases are: ${!cases[*]}" >&2 && exit 2; }
  once "$versions/$name" "$(python --version) ${cases[$name]} ${helpers[*]}" install_case
  echo "== $name"
  if [[ $name == pillow-* ]]; then
    PYTHONPATH=$versions/$name:$PYTHONPATH python -m pytest tests/python/images
  else
    "$versions/$name/bin/python" -m pytest tests/python/images
  fi
done
