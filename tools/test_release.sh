#!/usr/bin/env bash
# Installs the package beside one release of torch, in an environment of its own, and runs the tests.
# Further arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
release=${1:?usage: tools/test_release.sh TORCH_VERSION [PYTEST_ARGUMENTS...]}
folder=$root/build/environment-torch-$release

[[ -d $folder ]] || "${PYTHON:-python3}" -m venv "$folder"
export PATH=$folder/bin:$PATH
unset PYTHONPATH
pip install --quiet "torch==$release" expecttest hypothesis ninja numpy pytest pytest-xdist setuptools
echo "Building against torch $release. The first time takes a few minutes."
pip install --quiet --force-reinstall --no-deps "$root"

# Away from the sources, so that the installed package is the one that is imported.
cd "$folder"
python -m torch_gpuops
exec pytest "$root/test" "${@:2}"
