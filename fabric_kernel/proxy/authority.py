"""One sandbox's certificate authority. Its key never leaves this computer."""

from __future__ import annotations

import datetime
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fabric_kernel.config.hosts import parse_address

_PEM = serialization.Encoding.PEM
_MAX_CONTEXTS = 256


class Authority:
    def __init__(self, file: Path) -> None:
        """`file` keeps the key and certificate for whichever process serves this sandbox next."""
        self._file = file
        self._contexts: dict[str, ssl.SSLContext] = {}
        if not file.exists():
            _write_private(file, _new_authority())
        stored = file.read_bytes()
        key = serialization.load_pem_private_key(stored, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key, self._certificate = key, x509.load_pem_x509_certificate(stored)

    @property
    def certificate(self) -> str:
        return self._certificate.public_bytes(_PEM).decode()

    def context_for(self, host: str) -> ssl.SSLContext:
        """A server's context that the sandbox's clients accept as `host`."""
        if host not in self._contexts:
            if len(self._contexts) >= _MAX_CONTEXTS:
                self._contexts.clear()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.set_alpn_protocols(["http/1.1"])
            # `ssl` loads a key only from a file.
            file = self._file.with_name(f"certificate-{os.urandom(4).hex()}.pem")
            try:
                _write_private(file, self.issue(host))
                context.load_cert_chain(file)
            finally:
                file.unlink(missing_ok=True)
            self._contexts[host] = context
        return self._contexts[host]

    def issue(self, host: str) -> bytes:
        """A new key and its certificate, as PEM."""
        key, address = ec.generate_private_key(ec.SECP256R1()), parse_address(host)
        name = x509.IPAddress(address) if address else x509.DNSName(host)
        certificate = (
            _builder("Fabric proxy", key, days=365)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False
            )
            .sign(self._key, hashes.SHA256())
        )
        return _as_pem(key, certificate)


def _new_authority() -> bytes:
    key, name = ec.generate_private_key(ec.SECP256R1()), f"Fabric sandbox {os.urandom(4).hex()}"
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=True,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _builder(name, key, days=3650)
        .issuer_name(_name(name))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
    )
    return _as_pem(key, certificate)


def _builder(subject: str, key: ec.EllipticCurvePrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=2))  # The sandbox's clock may be behind.
        .not_valid_after(now + datetime.timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _as_pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private + certificate.public_bytes(_PEM)


def _write_private(file: Path, content: bytes) -> None:
    file.touch(0o600)
    file.write_bytes(content)
