"""Runs source code in another language, with only `sh` and that language's toolchain in the sandbox."""

from __future__ import annotations

import re

from fabric_kernel.errors import UsageError, did_you_mean

LANGUAGES = {
    **dict.fromkeys(("python", "py", "python3"), "python"),
    **dict.fromkeys(("sh", "shell"), "sh"),
    "bash": "bash",
    **dict.fromkeys(("javascript", "js", "node"), "javascript"),
    **dict.fromkeys(("typescript", "ts"), "typescript"),
    **dict.fromkeys(("go", "golang"), "go"),
    **dict.fromkeys(("rust", "rs"), "rust"),
}
"""From each name or alias to the language's name."""

MAX_SOURCE_BYTES = 100_000
"""The source travels as one argument, and Linux allows 128 KiB for that."""

# Installers add these folders to PATH in a login profile, which a sandbox's commands don't read.
_PRELUDE = """\
PATH=$PATH:$PWD/node_modules/.bin:/usr/local/go/bin:/usr/local/cargo/bin
PATH=$PATH:$HOME/.cargo/bin:$HOME/.bun/bin:$HOME/.deno/bin
has() { command -v "$1" >/dev/null 2>&1; }
lacks() { echo "This sandbox has no $1. Install it there, or use an image that has it, such as $2." >&2; exit 127; }
scratch() { dir=$(mktemp -d) || exit; trap 'rm -rf "$dir"' EXIT; trap 'exit 130' INT; trap 'exit 143' TERM; }
"""  # noqa: E501

# Source is given with --eval where possible, so that imports resolve from the current folder.
_SCRIPTS = {
    "python": """\
for python in python3 python; do has $python && exec $python -u -c "$1"; done
lacks "Python (python3)" python:3.12""",
    "sh": 'exec sh -c -- "$1" sh',
    "bash": """\
has bash || lacks bash ubuntu
exec bash -c -- "$1" bash""",
    "javascript": """\
if has node; then
  printf %s "$1" | node --input-type=commonjs --check 2>/dev/null && exec node --eval="$1"
  require='globalThis.require = (await import("module")).createRequire(process.cwd() + "/");'
  case $1 in *'require('*) ;; *) require= ;; esac
  exec node --input-type=module --eval="$require$1"
fi
has bun && exec bun --eval="$1"
has deno && exec deno eval -- "$1"
lacks "JavaScript runtime (node, bun or deno)" node:22""",
    "typescript": """\
has bun && exec bun --eval="$1"
has deno && exec deno eval --ext=ts -- "$1"
for flag in --experimental-transform-types --experimental-strip-types; do
  node $flag --eval='let a: number' >/dev/null 2>&1 && exec node $flag --no-warnings --eval="$1"
done
has node && has tsx && exec tsx --eval="$1"
has node && has ts-node && exec ts-node --transpile-only --eval="$1"
lacks "TypeScript runtime (node 22 or later, bun, deno, tsx or ts-node)" node:22""",
    "go": """\
has go || lacks "Go toolchain (go)" golang
scratch
[ -n "$GOCACHE" ] || [ -w "$HOME" ] || export GOCACHE="${TMPDIR:-/tmp}/go-build-cache"
printf %s "$1" >"$dir/main.go" && go build -o "$dir/main" "$dir/main.go" && "$dir/main\"""",
    "rust": """\
rustc --version >/dev/null 2>&1 || lacks "Rust toolchain (rustc)" rust
has cc || lacks "linker (cc), which Rust needs" rust
scratch
printf %s "$1" | rustc --edition 2021 -O --crate-name main -o "$dir/main" - && "$dir/main\"""",
}

_GO_PACKAGE = re.compile(r"^[ \t]*package\s+\w", re.MULTILINE)
_GO_IMPORTS = re.compile(r"(?:\s|;|//.*|import\s*\([^)]*\)|import\s*[\w.]*\s*\"[^\"]*\")*+")


def language_named(name: str) -> str:
    """The language with this name or alias, in any letter case. Raises `UsageError`."""
    if language := LANGUAGES.get(name.lower()):
        return language
    fix = did_you_mean(name, LANGUAGES) or f" Use one of {', '.join(_SCRIPTS)}."
    raise UsageError(f"There is no language '{name[:80]}'.{fix}")


def script_for(language: str, code: str) -> list[str]:
    """A command that runs `code` in the current folder, and exits as it does. Stdin stays the program's.

    Where the toolchain is missing, it says so in one line on stderr and exits with 127.
    """
    language = language_named(language)
    if "\0" in code:
        raise UsageError("The code holds a NUL character. Remove it.")
    if len(code.encode(errors="replace")) > MAX_SOURCE_BYTES:
        raise UsageError(f"Code may have {MAX_SOURCE_BYTES:,} bytes at most. Put it in a file and run that.")
    return ["sh", "-c", _PRELUDE + _SCRIPTS[language], language, _as_program(language, code) + "\n"]


def _as_program(language: str, code: str) -> str:
    """Bare statements get the frame that a compiler wants, without moving any line."""
    if language == "rust" and not re.search(r"\bfn\s+main\s*\(", code):
        return f"fn main() {{ {code}\n}}"
    if language != "go" or _GO_PACKAGE.search(code):
        return code
    if re.search(r"\bfunc\s+main\s*\(", code):
        return f"package main; {code}"
    imports = _GO_IMPORTS.match(code)
    assert imports
    return f"package main; {imports[0]}func main() {{ {code[imports.end() :]}\n}}"
