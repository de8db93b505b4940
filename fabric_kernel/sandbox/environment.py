"""The environment variables that a sandbox gets from the host."""

from fabric_kernel.config.secrets import Secrets
from fabric_kernel.config.target import Target
from fabric_kernel.proxy.placeholders import placeholders
from fabric_kernel.sandbox.session import HostSession


def environment_for(session: HostSession, target: Target) -> tuple[dict[str, str], list[str]]:
    """The sandbox's variables, and the names of those that are the host's secrets."""
    secrets = Secrets(session.root)
    env = {each.name: secrets.require(each.name) if each.value is None else each.value for each in target.env}
    env = session.jupyter_environment | env | placeholders(target, secrets)
    return env, [each.name for each in target.env if each.value is None]
