#!/usr/bin/env bash
# Creates .venv in the checkout, with the torch build that suits this machine's GPU, and the tested
# versions of all else, which constraints.txt lists.
#
#   launch/setup.sh [dev]         install; `dev` adds the test tools
#   launch/setup.sh --torch-build print the build that would be chosen
#   launch/setup.sh --gpu-torch   print the version of torch that a GPU gets
#
# PYTHON names the interpreter, and TORCH_BUILD (cpu, cu126 or cu130) overrides the choice.
# TORCH_INDEX names a mirror of torch's wheels, with a folder for each build.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

cpu_torch=2.13.0
# The simulated cards run this one too. 2.14 is the last release with wheels for a V100.
gpu_torch=2.14.1
[[ ${1:-} == --gpu-torch ]] && echo $gpu_torch && exit

choose_build() {
  local cards
  if ! command -v nvidia-smi >/dev/null || ! nvidia-smi -L >/dev/null 2>&1; then
    echo cpu
  # Drivers too old to report a compute capability are too old for CUDA 13 as well.
  elif ! cards=$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader); then
    echo cu126
  else
    # CUDA 13 needs sm_75 and driver 580, so a V100 (sm_70) gets CUDA 12.6, which ends at sm_90.
    LC_ALL=C awk -F', *' '$1 + 0 < 7.5 || ($2 + 0 < 580 && $1 + 0 < 10) { old = 1 }
      END { print (old ? "cu126" : "cu130") }' <<<"$cards"
  fi
}

# Only a warning: the jobs may run on other nodes, or with NVIDIA's cuda-compat package.
warn_of_old_driver() {
  local driver needed
  case $1 in
    cu126) needed=525 ;;
    cu130) needed=580 ;;
    *) return 0 ;;
  esac
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || return 0
  driver=${driver%%$'\n'*}
  if [[ $driver =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] < needed)); then
    echo "warning: NVIDIA driver $driver is too old for torch's $1 build, so training would run" \
      "on the CPU. Update it to $needed or later (on a data-centre card, NVIDIA's cuda-compat" \
      "package may do instead)." >&2
  fi
}

build=${TORCH_BUILD:-$(choose_build)}
warn_of_old_driver "$build"
case ${1:-} in
  --torch-build) echo "$build" && exit ;;
  "" | dev) ;;
  *) echo "usage: launch/setup.sh [dev | --torch-build | --gpu-torch]" >&2 && exit 2 ;;
esac

stamp=.venv/installed-$build-$(cat pyproject.toml constraints.txt launch/setup.sh | cksum | cut -d' ' -f1)
[[ -e $stamp${1:-} ]] && exit
# Jobs that start together take turns, since two pips would spoil each other's packages.
# Some cluster file systems have no locks.
mkdir -p .venv
exec 9>.venv/install.lock
flock 9 2>/dev/null || true
[[ -e $stamp${1:-} ]] && exit

if [[ ! -x .venv/bin/pip ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: rwkvtrain needs Python 3.11 or later. Name one: PYTHON=python3.12 $0" >&2
    exit 2
  fi
  "$python" -m venv .venv
fi

log=.venv/install.log
try_install() { .venv/bin/python -m pip install --disable-pip-version-check "$@" >$log 2>&1; }
install() {
  try_install "$@" && return
  # pip says why it discards a wheel long before its error, and with --quiet not at all.
  { grep '^ *Discarding' $log | head -n 5 || true; } >&2
  tail -n 20 $log >&2
  echo "error: \`pip install $*\` failed, as shown above. All of its output is in $PWD/$log." \
    "Mend that, then run $0 again." >&2
  exit 1
}

# Older ones, such as Debian 12's, discard Jinja2 and typing_extensions from torch's index.
# A local wheel folder may have no newer one, and then does not need it.
try_install 'pip>=23.2' || true

found=$(.venv/bin/python -c 'import torch
build = "cu" + torch.version.cuda.replace(".", "") if torch.version.cuda else "cpu"
print(torch.__version__.partition("+")[0] + "+" + build)' 2>/dev/null || true)
index=${TORCH_INDEX:-https://download.pytorch.org/whl}/$build
if [[ $build != cpu && $found != "$gpu_torch+$build" ]]; then
  echo "Installing torch $gpu_torch ($build) into .venv. This takes a few minutes."
  install --index-url "$index" "torch==$gpu_torch+$build"
# A CUDA build is kept on a machine without a GPU: that may be a cluster's login node.
elif [[ -z $found ]]; then
  echo "Installing torch $cpu_torch (cpu) into .venv. This takes a few minutes."
  # A local wheel folder, as many clusters have, comes before any download.
  try_install --no-deps --no-index torch==$cpu_torch ||
    try_install --no-deps --index-url "$index" torch==$cpu_torch || install torch==$cpu_torch
fi

extras=
if [[ ${1:-} == dev ]]; then
  extras='[dev]'
  .venv/bin/python -m pip show --quiet cuda-bindings 2>/dev/null || extras='[dev,cuda-check]'
fi
echo "Installing rwkvtrain$extras into .venv."
install --no-compile --constraint constraints.txt --editable ".$extras"
# On all cores, where pip would take one. Some packages ship files that are no valid Python.
.venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib || true
touch "$stamp" "$stamp${1:-}"
