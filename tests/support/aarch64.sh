#!/bin/sh
# `make test-aarch64`: runs the conformance suite and the profile tests on an emulated AArch64 processor.
# It needs a Debian whose Python is 3.11 or later, and the package qemu-user. It needs no root, and installs only into
# build/aarch64: Debian's arm64 Python through this machine's apt sources, and aarch64 wheels through the pip of $1.
set -eu
host_python=$1
root=$PWD/build/aarch64
command -v qemu-aarch64 >/dev/null || { echo "test-aarch64 needs qemu-aarch64, from the package qemu-user"; exit 1; }

if [ ! -x "$root/usr/bin/python3" ]; then
    mkdir -p "$root/apt/lists/partial" "$root/apt/archives/partial"
    : >"$root/apt/status"
    apt="apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=$(id -un)"
    apt="$apt -o Dir::State=$root/apt -o Dir::State::status=$root/apt/status -o Dir::Cache=$root/apt"
    $apt update
    $apt install --download-only --no-install-recommends python3 libstdc++6
    for package in "$root"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
    [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
fi
python="qemu-aarch64 -L $root $root/usr/bin/python3"

version=$($python -c "import sysconfig; print(sysconfig.get_python_version())")
rm -rf build/lib "$root/wheels"
"$host_python" -m pip install --quiet --no-compile --target "$root/wheels" --python-version "$version" \
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 . pytest hypothesis

$python -c "import platform; print('Python', platform.python_version(), 'on', platform.machine())"
PYTHONPATH=$root/wheels $python -m pytest tests/test_conformance.py tests/backends/lowering \
    -k "our_backends_conform or a_profile"
