# Sourced by ./dev: cross-builds with MinGW, then runs the Catch2 suites and the Python tests under
# Wine, with PyPI's torch for Windows. It needs Debian and micromamba.

# Without the preloader, Linux now and then puts a new process's heap at an address that Windows reserves,
# and CreateProcess fails with "Internal error".
need_system_packages wine wine64 wine64-preloader g++-mingw-w64-x86-64-posix
windows=$PWD/build/wine

# NumPy comes from PyPI, because conda's brings a second OpenMP. pip cannot resolve for another OS.
from_conda=(python=3.13 cloudpickle libjpeg-turbo pytest pytest-timeout pytest-xdist)
from_pypi=(torch==2.16.0 torchvision==0.29.2 numpy filelock setuptools sympy 'mpmath<1.4' networkx
  jinja2 markupsafe fsspec psutil hypothesis sortedcontainers attrs pillow tabulate tqdm colorama
  wrapt xxhash)

create_windows_python() {
  rm -rf "$windows"
  micromamba create --yes --quiet --prefix "$windows/python" --platform win-64 -c conda-forge \
    "${from_conda[@]}"
  python -m pip install --quiet --no-compile --no-deps --only-binary=:all: --platform win_amd64 \
    --python-version 3.13 --target "$windows/python/Lib/site-packages" "${from_pypi[@]}"
  rm "$windows/python/DLLs/_wmi.pyd" # Under Wine it crashes workers as they start.
  # In a prefix of their own, so that MinGW sees no Linux header.
  micromamba create --yes --quiet --prefix "$windows/headers" -c conda-forge --no-deps \
    libboost-headers=1.91 pybind11-global=3.0.4
}
once "$windows" "${from_conda[*]} ${from_pypi[*]}" create_windows_python

CMAKE_PREFIX_PATH=$windows/headers configure windows \
  -DRINGLOADER_CATCH_AMALGAMATED="$(catch2_source)" \
  -DRINGLOADER_BOOST_INCLUDE_DIR="$windows/headers/include" \
  -DJPEG_ROOT="$windows/python/Library" \
  -DPython_INCLUDE_DIR="$windows/python/include" \
  -DPython_LIBRARY="$windows/python/libs/python313.lib"
cmake --build build/windows
# A library is looked for beside the program, and not on the PATH.
for folder in build/windows/tests "$windows/python"; do cp "$windows/python/Library/bin/jpeg8.dll" "$folder"; done

export WINEPREFIX=$windows/prefix WINEDEBUG=-all WINEPATH=$windows/python/Library/bin
# NumPy and torch's exceptions need Microsoft's runtime, and crash on Wine's own. With the mount manager,
# each stat() takes a millisecond longer.
export WINEDLLOVERRIDES="mscoree,mshtml,mountmgr.sys,winemenubuilder.exe,winedbg.exe=d;\
ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_1,msvcp140_atomic_wait=n,b"
export KMP_AFFINITY=disabled
unset PYTHONDONTWRITEBYTECODE
mkdir -p "$WINEPREFIX"
trap 'wineserver -k' EXIT
wineserver -p
{ wineboot -i && wine winecfg -v win10; } >/dev/null 2>&1

# python.exe dies if its output is a regular file, or its input is closed.
windows_python() { wine "$windows/python/python.exe" "$@" </dev/null 2>&1 | cat; }
# Each process takes many seconds to import torch here, and one test may start ten.
windows_pytest() { windows_python -m pytest -p no:cacheprovider -m 'not frameworks' --timeout 900 "$@"; }

case ${1:-} in
  "")
    run_catch2 windows
    mapfile -t selected < <(grep '^tests/' tools/windows-tests.txt)
    windows_pytest --numprocesses 2 "${selected[@]}"
    ;;
  --all)
    run_catch2 windows
    windows_pytest --numprocesses 2 "${@:2}"
    ;;
  --python) windows_python "${@:2}" ;;
  *) windows_pytest "$@" ;;
esac
