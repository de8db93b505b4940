"""What the providers that call a service's SDK have in common."""

from fabric_kernel.providers.sdk.process import Output, SdkProcess
from fabric_kernel.providers.sdk.provider import PAUSED_RETENTION, SdkProvider

__all__ = ["PAUSED_RETENTION", "Output", "SdkProcess", "SdkProvider"]
