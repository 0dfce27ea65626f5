# Sourced by ./dev: builds the sdist, a wheel from it and the CMake package, and uses each from
# outside the checkout. Any arguments are interpreters, with torch and the test extras, on which to
# run the Python tests against the wheel. They must be of this environment's Python version.

checkout=$PWD
outside=$(mktemp -d)
trap 'rm -rf "$outside"' EXIT
unset PYTHONPATH

echo "== An outside project, against the installed CMake package"
configure release
cmake --build build/release --target ringloader_torch
cmake --install build/release --prefix "$outside/prefix" >/dev/null
cmake -S examples/cpp -B "$outside/example" -G Ninja --log-level=ERROR \
  -DCMAKE_PREFIX_PATH="$outside/prefix"
cmake --build "$outside/example"
python examples/cpp/export_digits.py "$outside/digits.csv"
"$outside/example/train_digits" "$outside/digits.csv"
python examples/cpp/kill_and_resume.py "$outside/example/train_photos"

echo "== One without libtorch, against the package and against the source"
for source in "" "$checkout"; do
  cmake -S tests/outside -B "$outside/frames" -G Ninja --log-level=ERROR \
    -DCMAKE_PREFIX_PATH="$outside/prefix" -DRINGLOADER_SOURCE="$source" -DCMAKE_UNITY_BUILD=ON \
    -DCMAKE_DISABLE_FIND_PACKAGE_{Torch,Catch2}=ON
  cmake --build "$outside/frames"
  "$outside/frames/frames"
done

echo "== The sdist, and a wheel from it"
rm -rf dist
# The oldest C library that is supported, with the newest compiler. pip's isolated build has no
# Boost but its own requirement, unless the system has one.
oldest=$checkout/build/glibc-2.28
for_oldest=(gxx sysroot_linux-64=2.28 libjpeg-turbo)
create_oldest() {
  "$conda_tool" create --yes --quiet --prefix "$oldest" -c conda-forge "${for_oldest[@]}"
}
once "$oldest" "${for_oldest[*]}" create_oldest
env -u CMAKE_PREFIX_PATH -u CONDA_PREFIX PATH=/usr/bin:/bin CXX="$oldest/bin/g++" JPEG_ROOT="$oldest" \
  "$checkout/.env/bin/python" -m build --outdir dist . >"$outside/build.log" 2>&1 ||
  { cat "$outside/build.log" && exit 1; }
wheel=$(compgen -G "$checkout/dist/*.whl")
for file in py.typed _core.pyi; do python -m zipfile --list "$wheel" | grep "ringloader/$file"; done
python -m zipfile --extract "$wheel" "$outside/wheel"
needs=$(readelf --version-info "$outside"/wheel/ringloader/_core*.so)
if grep -E 'GLIBCXX_|CXXABI_|GLIBC_2\.(29|[3-9][0-9])' <<<"$needs"; then
  echo "The wheel needs more of the system than glibc 2.28." >&2
  exit 1
fi
if readelf --dynamic --dyn-syms "$outside"/wheel/ringloader/_core*.so | grep -i jpeg; then
  echo "The wheel needs or exports libjpeg, which it must only load at run time." >&2
  exit 1
fi

# use_from PYTHON REQUIREMENT: installs into a new environment that borrows PYTHON's torch.
use_from() {
  rm -rf "$outside/venv"
  "$1" -m venv --system-site-packages "$outside/venv"
  "$outside/venv/bin/pip" install --quiet --no-deps "$2"
  (cd "$outside" && venv/bin/ringloader run "$checkout/examples/train_digits.py" --epochs 2)
}

echo "== The wheel"
use_from python "$wheel"
if [[ ${RINGLOADER_ALL_INSTALLS:-} ]]; then # Each builds the module once more.
  echo "== The sdist"
  use_from python "$(compgen -G "$checkout/dist/*.tar.gz")"
  echo "== The git URL"
  use_from python "git+file://$checkout"
fi
for interpreter; do
  echo "== The wheel's tests with $interpreter"
  use_from "$interpreter" "$wheel"
  "$outside/venv/bin/python" -m pytest --numprocesses 2 -m "not frameworks"
done
