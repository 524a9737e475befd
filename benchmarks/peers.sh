#!/bin/sh
# Make .venv-peers, which holds the loaders that kitlib is measured against (about 9 GB).
# FFCV compiles against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config: install those first.
set -eu
unset PYTHONDONTWRITEBYTECODE
cd "$(dirname "$0")/.."
"${PYTHON:-python3.11}" -m venv .venv-peers
install=".venv-peers/bin/pip install --quiet"
$install setuptools wheel torch torchvision albumentations==2.0.8 tensorflow-cpu numba tqdm
$install nvidia-dali-cuda120
$install terminaltables pytorch_pfn_extras fastargs assertpy psutil pandas
$install --no-deps --no-build-isolation ffcv
