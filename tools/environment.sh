# Sourced by ./dev: the environment in .env/, and what has to come from the system.

conda_tool=$(command -v micromamba || command -v mamba || command -v conda || true)

# Installs Debian packages that are missing, or says how to. Elsewhere, the build says what it lacks.
need_system_packages() {
  command -v apt-get >/dev/null || return 0
  local missing=() package
  for package; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    echo "Install these first: sudo apt-get install --no-install-recommends ${missing[*]}" >&2
    exit 1
  fi
  apt-get update -qq >&2
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# once FOLDER RECIPE COMMAND: runs the command, unless it has already made the folder by that recipe.
once() {
  [[ $(cat "$1/recipe" 2>/dev/null) != "$2" ]] || return 0
  "$3"
  echo "$2" >"$1/recipe"
}

create_environment() {
  echo "Setting up .env/ (once; a few minutes)..."
  rm -rf .env build/release
  if [[ $conda_tool == *micromamba ]]; then
    "$conda_tool" create --yes --quiet --prefix "$PWD/.env" --file environment.yml
  elif [[ -n $conda_tool ]]; then
    "$conda_tool" env create --quiet --prefix "$PWD/.env" --file environment.yml
  else
    command -v c++ >/dev/null || need_system_packages g++
    [[ $(command -v python3) != /usr/bin/python3 ]] || need_system_packages python3-dev python3-venv
    (need_system_packages libjpeg-dev) || echo "Going on without it: Pillow will decode JPEGs." >&2
    python3 -m venv .env
    .env/bin/pip install --quiet --requirement tools/requirements.txt \
      "$(grep -o 'libboost-headers==[0-9.]*' pyproject.toml)"
  fi
}

use_environment() {
  case $OSTYPE in
    darwin*) echo "ringloader does not support macOS. It runs on Linux and Windows." >&2 && exit 1 ;;
    msys* | cygwin*) echo "On Windows, run dev.cmd." >&2 && exit 1 ;;
  esac
  once .env "$(cat environment.yml tools/requirements.txt | cksum)" create_environment
  export PATH=$PWD/.env/bin:$PATH PYTHONPATH=$PWD/python
  CMAKE_PREFIX_PATH=$PWD/.env:$(python -m pybind11 --cmakedir)
  CMAKE_PREFIX_PATH+=:$(python -c 'import site; print(site.getsitepackages()[0])')
  export CMAKE_PREFIX_PATH
}

# Prints the folder of Catch2 3's amalgamated source, which it takes from Debian 13's source package.
catch2_source() {
  local folder=$PWD/build/catch2
  if ! compgen -G "$folder/Catch2-*/extras" >/dev/null; then
    need_system_packages debian-archive-keyring
    local mirror
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
    mkdir -p "$folder/lists/partial"
    echo "deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" \
      >"$folder/sources.list"
    local private=(-qq -o "Dir::Etc::SourceList=$folder/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=$folder/lists" -o "Dir::Cache=$folder" -o APT::Sandbox::User=root)
    (cd "$folder" && apt-get "${private[@]}" update &&
      apt-get "${private[@]}" source --download-only catch2 && tar -xf catch2_*.orig.tar.*) >&2
  fi
  compgen -G "$folder/Catch2-*/extras"
}

# conda-forge and newer systems have Catch2 3. Debian 12 has only version 2.
catch2_option() {
  local source=
  if [[ ! -e .env/include/catch2/catch_all.hpp && ! -e /usr/include/catch2/catch_all.hpp ]] &&
    grep -qs '^ID=debian' /etc/os-release; then
    source=$(catch2_source)
  fi
  echo "-DRINGLOADER_CATCH_AMALGAMATED=$source"
}
