#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest, after one of these:
#
#   --quick           leaves out the slow tests
#   --simulated-gpu   runs only the tests for a GPU, on simulated V100s; see docs/simulator.md
#
# Otherwise all run as on a machine without a GPU. If there is one, those for a GPU then run on it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev
unset PYTHONDONTWRITEBYTECODE # or each process that a test starts would compile the package again

no_such_test=5 # pytest's status where the arguments leave nothing to run

if [[ ${1:-} == --simulated-gpu ]]; then
  status=0 empty=0
  for mode in "--cards 2" "--cards 4 --no-values"; do
    # shellcheck disable=SC2086 # a mode is several words
    launch/simulate.sh $mode pytest --gpu --numprocesses 2 "${@:2}" && continue
    if (($? == no_such_test)); then empty=$((empty + 1)); else status=1; fi
  done
  exit $((empty == 2 ? no_such_test : status))
fi

if [[ ${1:-} == --quick ]]; then set -- -m "not slow" "${@:2}"; fi
.venv/bin/python -m pytest --numprocesses 2 "$@"
if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  .venv/bin/python -m pytest --gpu "$@" || (($? == no_such_test))
fi
