"""The webhook's self-signed certificates, and when to replace them.

Three are trusted at any time: the one being served, the one before it and the one after it. So a
certificate has been trusted for a whole period before any replica serves it, and stays trusted
for a whole period afterwards.
"""

import datetime
import ipaddress
from collections.abc import Collection, Mapping

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

Files = Mapping[str, bytes]
"""The content of the Secret."""

CERTIFICATE, KEY = "tls.crt", "tls.key"
_PREVIOUS, _NEXT, _NEXT_KEY = "previous.crt", "next.crt", "next.key"
_CLOCK_SLACK = datetime.timedelta(days=1)


def bundle(files: Files) -> bytes:
    return b"".join(files.get(name, b"") for name in (_PREVIOUS, CERTIFICATE, _NEXT))


def renewed(
    files: Files, hosts: Collection[str], period: datetime.timedelta, now: datetime.datetime
) -> Files:
    """Returns the very same `files` while they need no change, and else their successors."""
    upcoming = _usable(files.get(_NEXT), files.get(_NEXT_KEY), hosts, now)
    current = _usable(files.get(CERTIFICATE), files.get(KEY), hosts, now)
    if current and upcoming and now < upcoming.not_valid_before_utc + _CLOCK_SLACK + period:
        return files
    certificate, key = (files[_NEXT], files[_NEXT_KEY]) if upcoming else _issue(hosts, period, now)
    following, following_key = _issue(hosts, period, now)
    return {
        _PREVIOUS: files.get(CERTIFICATE, b""),
        CERTIFICATE: certificate,
        KEY: key,
        _NEXT: following,
        _NEXT_KEY: following_key,
    }


def _usable(
    pem: bytes | None, key: bytes | None, hosts: Collection[str], now: datetime.datetime
) -> x509.Certificate | None:
    try:
        certificate = x509.load_pem_x509_certificate(pem or b"")
        public = serialization.load_pem_private_key(key or b"", None).public_key()
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, TypeError, x509.ExtensionNotFound):
        return None
    fits = public == certificate.public_key() and set(map(_name, hosts)) <= set(names)
    return certificate if fits and now + _CLOCK_SLACK < certificate.not_valid_after_utc else None


def _issue(
    hosts: Collection[str], period: datetime.timedelta, now: datetime.datetime
) -> tuple[bytes, bytes]:
    key = ec.generate_private_key(ec.SECP256R1())
    serial = x509.random_serial_number()
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"vgpu-webhook-{serial:x}")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(serial)
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + 3 * period + 2 * _CLOCK_SLACK)
        .add_extension(x509.SubjectAlternativeName(map(_name, sorted(hosts))), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), private


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
