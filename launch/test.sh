#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
# A first argument of --quick leaves out the slow tests.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh dev
if [[ ${1:-} == --quick ]]; then set -- -m "not slow" "${@:2}"; fi
exec .venv/bin/python -m pytest --numprocesses 2 "$@"
