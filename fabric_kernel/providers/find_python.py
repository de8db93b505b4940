"""The shell script that runs a program with the first usable Python on a machine."""

NO_PYTHON = "fabric: no usable Python"

# $1 is the program, and $2 an interpreter to try first. Version checks cost a start each, so the
# program does its own: it exits with 97, before it reads anything, on a Python that is too old.
FIND_PYTHON = (
    'for p in "$2" python3 python python3.14 python3.13 python3.12 python3.11 python3.10; do '
    'command -v "$p" >/dev/null 2>&1 || continue; "$p" -I -c "$1"; s=$?; '
    "case $s in 2|97|126|127) ;; *) exit $s;; esac; done; "
    f'echo "{NO_PYTHON}" >&2; exit 97'
)
