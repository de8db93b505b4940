"""Slurm: each sandbox is one batch job."""

from fabric_kernel.providers.slurm.provider import SlurmProvider

__all__ = ["SlurmProvider"]
