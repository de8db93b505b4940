# Sourced by the scripts beside it, from the project's root: makes .venv, and puts it first on the PATH.

find_python() {
    local name
    for name in "${PYTHON:-python3}" python3.14 python3.13 python3.12 python3.11 python; do
        "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo "$name" && return
    done
    echo "Fabric needs Python 3.11 or newer. Install it, or name it with PYTHON=PATH." >&2
    return 1
}

if [ ! -x .venv/bin/uv ]; then
    python=$(find_python)
    "$python" -m venv .venv
    .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
