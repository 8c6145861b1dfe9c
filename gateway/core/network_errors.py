"""Why a connection could not be opened, in words that quote no URL."""

import os
import socket
import ssl

# OpenSSL's codes for missing key identifiers, basic constraints that are not critical, and a missing key usage.
_STRICT_CHECKS = (85, 86, 89, 92)


def describe_certificate_error(error: Exception) -> str:
    cause = f"its certificate was refused: {error}"
    if getattr(error, "verify_code", None) not in _STRICT_CHECKS:
        return cause
    return (
        f"{cause}. Python 3.13 and later demand extensions that a plain `openssl req -x509` leaves out. Issue the "
        "authority's certificate again with `-addext keyUsage=critical,keyCertSign,cRLSign` and critical basic "
        "constraints, and the server's with an authorityKeyIdentifier"
    )


def describe_os_error(error: OSError) -> str:
    if error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was reset"
