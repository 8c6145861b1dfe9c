"""The signals that stop a gateway."""

import asyncio
import signal

from gateway.exchange.clock import resolve


class Signals:
    """SIGTERM asks for a drain. A second one, SIGINT and SIGHUP ask to stop now, which still reaps every child."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.any: asyncio.Future[None] = self._loop.create_future()
        self.urgent: asyncio.Future[None] = self._loop.create_future()
        self._earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        if self._earlier[signal.SIGHUP] is signal.SIG_IGN:  # as under nohup
            del self._earlier[signal.SIGHUP]
        for number in self._earlier:
            self._loop.add_signal_handler(number, self._receive, number)

    def _receive(self, number: int) -> None:
        if number != signal.SIGTERM or self.any.done():
            resolve(self.urgent)
        resolve(self.any)

    def close(self) -> None:
        """Puts the earlier handlers back."""
        for number, handler in self._earlier.items():
            self._loop.remove_signal_handler(number)
            signal.signal(number, handler or signal.SIG_DFL)
