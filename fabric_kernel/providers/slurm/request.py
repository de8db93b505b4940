"""A target's options as the flags of `sbatch`."""

from __future__ import annotations

import math
import re
import shlex

from fabric_kernel.config.target import Target
from fabric_kernel.errors import UsageError

_ONE_JOB = "a sandbox is one job that Fabric submits and follows"
_REFUSED = {
    **dict.fromkeys(("-a", "--array", "--wrap", "-W", "--wait", "--test-only", "-Q", "--quiet"), _ONE_JOB),
    **dict.fromkeys(("-J", "--job-name"), "Fabric finds the job by its name"),
    **dict.fromkeys(("-M", "--clusters", "--cluster"), "the job must run on the login node's own cluster"),
}


def job_flags(target: Target) -> list[str]:
    """Those of `--slurm` come last, so that they win. Raises `UsageError` for what can't be asked."""
    values = {
        "partition": target.queue,
        "account": target.account,
        "cpus-per-task": target.cpus and math.ceil(target.cpus),
        "mem": target.memory and f"{math.ceil(target.memory / 2**20)}M",
        "gres": target.gpu and _gres(target.gpu),
        "time": target.ttl and math.ceil(target.ttl / 60),
    }
    asked = [f"--{flag}={value}" for flag, value in values.items() if value]
    return ["--output=/dev/null", *asked, *_own_flags(target.slurm or "")]


def _gres(gpu: str) -> str:
    found = re.fullmatch(r"(?:gpu:)?(?:([0-9]+)|(\w[\w.-]*)(?::([0-9]+))?)", gpu)
    if not found or gpu == "all":
        raise UsageError("On Slurm, --gpu takes a count, a type or both. Write it like 2, a100 or a100:2.")
    return f"gpu:{found[1]}" if found[1] else f"gpu:{found[2]}:{found[3] or 1}"


def _own_flags(text: str) -> list[str]:
    words = shlex.split(text)
    if words and not words[0].startswith("-"):
        raise UsageError("--slurm takes options of sbatch. Write it like --slurm '--qos=short -C ib'.")
    for word in words:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        if flag in _REFUSED:
            raise UsageError(f"--slurm can't pass {flag}: {_REFUSED[flag]}. Leave it out.")
    return words
