"""Recognises files that hold credentials, by their name or by what they begin with."""

from __future__ import annotations

import functools
import re

JUDGED_BYTES = 16 << 10
"""How much of a file is looked at. Files of keys are smaller; larger ones are mostly data."""

_NAMES = frozenset(
    {
        *(".ssh", ".aws", ".azure", ".gnupg", ".kube", ".netrc", "_netrc", ".git-credentials", ".htpasswd"),
        *(".pypirc", ".npmrc", ".pgpass", "pgpass.conf", ".my.cnf", ".s3cfg", ".boto", ".vault-token"),
        *(".databrickscfg", ".modal.toml", ".renviron", ".secrets", "kaggle.json", "kubeconfig"),
        *("secrets.toml", "secrets.yaml", "secrets.yml", "secrets.json"),
    }
)
_PREFIXES = (".env", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519")
_SUFFIXES = (".pem", ".key", ".p12", ".pfx", ".ppk", ".jks", ".keytab", ".kdbx", ".env", ".tfstate")
_SETTINGS = (
    "json",
    "yaml",
    "yml",
    "toml",
    "ini",
    "cfg",
    "cnf",
    "conf",
    "config",
    "properties",
    "tfvars",
    "sh",
)

_KEY_FILE = re.compile(rb"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File)")
# Each pattern starts with fixed text, which `re` finds many times faster than it finds alternatives.
_ISSUED = (
    rb"PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/=-]{20}",
    rb"AGE-SECRET-KEY-1[0-9A-Z]{58}",
    rb"sk-(?<![\w-]sk-)(?:(?:ant|proj|or|svcacct)-[\w-]{32,}|[A-Za-z0-9]{32,})",
    rb"k_live_[A-Za-z0-9]{24,}",
    rb"gh[pousr]_[A-Za-z0-9]{36,}",
    rb"github_pat_\w{60,}",
    rb"glpat-[\w-]{20,}",
    rb"hf_(?<!\whf_)[A-Za-z0-9]{34,}",
    rb"xox[abprs]-[0-9][\w-]{20,}",
    rb"AKIA(?<!\wAKIA)[A-Z0-9]{16}\b",
    rb"AIza(?<![\w+/]AIza)[\w-]{35}(?![\w+/-])",
    rb"e2b_[0-9a-f]{40}",
    rb"pypi-AgE[\w-]{50,}",
)
_ASSIGNED = (
    rb"""["']?[ \t]*[:=][ \t]*(?P<quote>["']?)"""
    rb"(?P<value>[!#-&(-+\--|~]{6,})(?P=quote)[ \t]*(?:[,;}#\r\n]|\Z)"
)
_PASSWORDS = (rb"pass(?:word|wd|phrase)" + _ASSIGNED, rb"secret" + _ASSIGNED)
_TOKENS = (rb"token" + _ASSIGNED, rb"key(?:-data)?" + _ASSIGNED, rb'"auth' + _ASSIGNED)
_KIND_OF_KEY = rb"(?:api|access|secret|private|account|client|auth|license|subscription)[-_ ]?\Z"
_LOGINS = (
    rb"://[^\s/:@\"']*:(?P<value>[^\s/@\"']{4,})@",
    rb"machine\s+\S+\s+login\s+\S+\s+password\s+(?P<value>\S+)",
)
_STAND_IN = (
    rb"^[$<{%\[(*!/~.]|passw|secret$|example|change.?(?:me|this)|your|x{5}|dummy|placeholder|redacted|environ"
    rb"|^(?:string|false|none|null|required|optional|pass|\d+\.\d+.*)$"
)
_VARIABLE = rb"[A-Z]+(?:_[A-Z]+)+"
# For a small file, a look-up in the cache of `re` costs more than the search.
_compiled = functools.cache(re.compile)


def has_secret_name(name: str, is_folder: bool) -> bool:
    """`name` is the last part of a path, in lower case."""
    return name in _NAMES or name.startswith(_PREFIXES) or (not is_folder and name.endswith(_SUFFIXES))


def holds_credentials(name: str, start: bytes) -> bool:
    """Whether a file that begins with `start` has a private key, a token or a password in it."""
    start = start[:JUDGED_BYTES]
    if _KEY_FILE.match(start, 0, 200):
        return True
    if start.startswith((b"\xff\xfe", b"\xfe\xff")):  # As PowerShell writes text.
        start = start.decode("utf-16", "replace").encode()
    if b"\0" in start:
        return False
    for pattern in map(_compiled, _ISSUED):
        for found in pattern.findall(start):
            if not re.search(rb"(?i)example|x{8}", found):
                return True
    stem, _, suffix = name.lower().rpartition(".")
    return len(start) < JUDGED_BYTES and _sets_a_secret(start, is_settings=not stem or suffix in _SETTINGS)


def _sets_a_secret(text: bytes, is_settings: bool) -> bool:
    """In code and prose only a random-looking value counts, since `password = form.value` is none."""
    lowered = text.lower()
    for pattern in (*_PASSWORDS, *_LOGINS, *_TOKENS):
        for match in _compiled(pattern).finditer(lowered):
            value = text[match.start("value") : match.end("value")]
            if re.search(_STAND_IN, match["value"]) or re.fullmatch(_VARIABLE, value):
                continue
            if match[0].startswith(b"key") and not _is_key_to_a_service(lowered, match.start()):
                continue
            if _looks_random(value) or (is_settings and pattern not in _TOKENS):
                return True
    return False


def _is_key_to_a_service(text: bytes, position: int) -> bool:
    """A bare `key` mostly names a column or an entry, unless it is half of a login."""
    is_login = len(text) < 512 and b"user" in text
    return is_login or re.search(_KIND_OF_KEY, text[max(0, position - 16) : position]) is not None


def _looks_random(value: bytes) -> bool:
    is_one_word = re.fullmatch(rb"[\w+/=.~-]{16,}", value) is not None
    return is_one_word and len(re.findall(rb"[0-9][A-Za-z]|[a-z][A-Z]{2}", value)) >= 3
