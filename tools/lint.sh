# Sourced by ./dev. It needs the conda environment.

files() { git ls-files -co --exclude-standard "$@"; }

files '*.cpp' '*.hpp' | xargs clang-format --dry-run --Werror
ruff check
ruff format --check
mypy
actionlint

tidy() { xargs -P 2 -n 1 clang-tidy --quiet --extra-arg={-w,-std=c++20} "$@" 2> >(grep -v ' generated\.$' >&2); }

# Most of clang-tidy's time goes into headers, so it reads the sources in the build's unity files.
configure lint "$(catch2_option)"
grep -Po '"file": "\K[^"]+' build/lint/compile_commands.json |
  tidy -p build/lint --config-file=.clang-tidy --extra-arg=-idirafter"$PWD/.env/include"

need_system_packages g++-mingw-w64-x86-64-posix
mingw=(--target=x86_64-w64-mingw32 -std=c++20 -DNOMINMAX -Iipc/include -Iipc/src -Iloader/include
  -Itests -idirafter .env/include)
for folder in $(x86_64-w64-mingw32-g++-posix -xc++ -E -v /dev/null 2>&1 | grep '^ /.*/include/c++'); do
  mingw+=(-isystem "$folder")
done
for part in ipc tests; do
  files "$part/*windows*.cpp" | sed "s|.*|#include \"$PWD/&\" // NOLINT|" >build/lint/windows_$part.cpp
done
printf '%s\n' build/lint/windows_*.cpp | xargs -P 2 -I {} clang-tidy --quiet {} -- -w "${mingw[@]}" \
  -isystem /usr/x86_64-w64-mingw32/include
