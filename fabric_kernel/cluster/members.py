"""Which of a cluster's sandboxes can reach each other without the host, and how."""

from __future__ import annotations

import datetime
import functools
import hashlib

from fabric_kernel.common.requests.cluster import Member
from fabric_kernel.config.mounts import OWN_FOLDER
from fabric_kernel.providers.registry import load_provider
from fabric_kernel.sandbox.live import LiveSandbox


class Members:
    def describe(self, sandbox: LiveSandbox) -> Member:
        target = sandbox.target
        provider, network = load_provider(target.provider), ""
        if provider.shares_network:
            network = hashlib.sha256(ascii([target.label, target.context]).encode()).hexdigest()[:6]
        return {
            "id": sandbox.id,
            # Whoever sees this layer can already put code in the way of all that stand on it.
            "shared_folder": f"{OWN_FOLDER}/layer/sockets" if provider.local and provider.isolated else "",
            "network": network,
            "certificate": network and self._certificate,
        }

    @functools.cached_property
    def _certificate(self) -> str:
        """It signs itself, and both ends of a connection must show it. The host never stores it."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Fabric cluster")])
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - datetime.timedelta(days=2),  # A node's clock may be behind.
            not_valid_after=now + datetime.timedelta(days=3650),
        ).sign(key, hashes.SHA256())
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        return (certificate.public_bytes(pem) + private).decode()
