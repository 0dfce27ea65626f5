# Sourced by ./dev: the whole sweep of resumes under Lightning, with the oldest version that resumes
# loaders and with that of the environment, under both package names. Then an older Accelerate.

old=(lightning==2.2.0.post0 pytorch-lightning==2.2.0.post0 accelerate==1.12.0)

install_old_frameworks() {
  rm -rf build/old-frameworks
  python -m pip install --quiet --no-deps --target build/old-frameworks "${old[@]}"
}

build_module
once build/old-frameworks "${old[*]}" install_old_frameworks
for path in "$PYTHONPATH" "$PYTHONPATH:$PWD/build/old-frameworks"; do
  for package in lightning.pytorch pytorch_lightning; do
    PYTHONPATH=$path RINGLOADER_LIGHTNING_SWEEP=$package \
      python -m pytest tests/python/frameworks/test_lightning.py "$@"
  done
done
PYTHONPATH=$PYTHONPATH:$PWD/build/old-frameworks python -m pytest -k "accelerate or prepared"
