"""A stdio server that starts fast: it joins its pipes to a `StdioServer` in the test, which does the talking.

Usage: child.py PORT [stubborn] [flood]
It exits with status 3 when the test closes the socket. `stubborn` ignores the end of its input, and TERM.
`flood` writes 300 KB with no newline to standard error before each message.
"""

import os
import select
import signal
import socket
import sys


def main(port, options):
    peer = socket.create_connection(("127.0.0.1", port))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.sendall(b"%d\n" % os.getpid())
    if "stubborn" in options:
        signal.signal(signal.SIGTERM, lambda *_: peer.sendall(b'{"method":"child/term"}\n'))
    sources = [0, peer]
    while True:
        for source in select.select(sources, [], [])[0]:
            if source is peer:
                if not (data := peer.recv(1 << 16)):
                    return 3
                if "flood" in options:
                    sys.stderr.write("x" * 300_000)
                    sys.stderr.flush()
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
            elif data := os.read(0, 1 << 16):
                peer.sendall(data)
            elif "stubborn" in options:
                sources.remove(0)
                peer.sendall(b'{"method":"child/eof"}\n')
            else:
                return 0


if __name__ == "__main__":
    try:
        sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
    except ConnectionError:
        sys.exit(3)
