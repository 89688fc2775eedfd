# Sourced by the other scripts. `prepare MODULE...` finds or makes a Python that has torch and those
# modules, puts it first on PATH as $python, and builds the package in place.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
pinned_torch=torch==2.13.0

missing_modules() {
  "$1" -c '
import importlib.util, shutil, sys
def has(name): return importlib.util.find_spec(name) or name == "ninja" and shutil.which(name)
print(*(name for name in sys.argv[1:] if not has(name)))' "${@:2}"
}

# The new environment sees the packages of the old one, so a torch that is there is the one used.
make_environment() {
  if [[ ! -f $root/.venv/ready ]]; then
    echo "Making an environment in $root/.venv"
    "$python" -m venv "$root/.venv"
    touch "$root/.venv/ready"
  fi
  local site
  site=$("$root/.venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  if [[ -z $(missing_modules "$python" torch) && $site != $("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))') ]]; then
    "$python" -c 'import sys; print(*filter(None, sys.path), sep="\n")' >"$site/outer.pth"
  fi
  python=$root/.venv/bin/python
}

prepare() {
  python=${PYTHON:-$(command -v python3 || command -v python)}
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed")'
  local needed=(torch setuptools ninja numpy "$@") missing
  if [[ -n $(missing_modules "$python" "${needed[@]}") ]]; then
    make_environment
    read -ra missing <<<"$(missing_modules "$python" "${needed[@]}")"
    if ((${#missing[@]})); then
      echo "Installing ${missing[*]}"
      "$python" -m pip install --quiet --disable-pip-version-check "${missing[@]/#torch/$pinned_torch}"
    fi
  fi
  PATH=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$PATH
  command -v ninja >/dev/null || PATH=$PATH:$("$python" -c 'import ninja; print(ninja.BIN_DIR)')
  export PATH PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

  echo "Building. The first time takes a few minutes."
  mkdir -p "$root/build"
  if ! (cd "$root" && "$python" setup.py build_ext --inplace) >"$root/build/log" 2>&1; then
    tail -n 40 "$root/build/log" >&2
    echo "The build failed. Its whole log is $root/build/log" >&2
    exit 1
  fi
  grep '^gpuops:' "$root/build/log" || true
}
