#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
# A first argument of --quick leaves out the slow tests.
# They all run as on a machine without a GPU. If there is one, those for a GPU then run on it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile the package again
if [[ ${1:-} == --quick ]]; then set -- -m "not slow" "${@:2}"; fi
.venv/bin/python -m pytest --numprocesses 2 "$@"
if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  .venv/bin/python -m pytest --gpu "$@" || (($? == 5)) # 5: the arguments name no such test
fi
