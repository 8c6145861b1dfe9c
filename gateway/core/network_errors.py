"""Why a connection could not be opened, in words that quote no URL."""

import os
import socket
import ssl


def describe_os_error(error: OSError) -> str:
    if error.errno and not isinstance(error, ssl.SSLError | socket.gaierror):
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was reset"
