"""The signals that stop a gateway, or make it reload."""

import asyncio
import signal
from collections.abc import Callable

from gateway.core.clock import resolve


class Signals:
    """SIGTERM asks for a drain. A second one and SIGINT ask to stop now, which still reaps every child.

    SIGHUP asks for a reload, of a gateway that `reloads`. Any other has lost its terminal, and stops.
    """

    def __init__(self, *, reloads: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self.any: asyncio.Future[None] = self._loop.create_future()
        self.urgent: asyncio.Future[None] = self._loop.create_future()
        self._reloads = reloads
        self._reload: Callable[[], object] | None = None
        self._is_reload_due = False
        self._earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
        if self._earlier[signal.SIGHUP] is signal.SIG_IGN and not reloads:  # as under nohup
            del self._earlier[signal.SIGHUP]
        for number in self._earlier:
            self._loop.add_signal_handler(number, self._receive, number)

    def on_reload(self, reload: Callable[[], object]) -> None:
        """A SIGHUP that came while the gateway was starting counts too."""
        self._reload = reload
        if self._is_reload_due:
            reload()

    def _receive(self, number: int) -> None:
        if number == signal.SIGHUP and self._reloads:
            self._is_reload_due = self._reload is None
            if self._reload is not None:
                self._reload()
            return
        if number != signal.SIGTERM or self.any.done():
            resolve(self.urgent)
        resolve(self.any)

    def close(self) -> None:
        """Puts the earlier handlers back."""
        for number, handler in self._earlier.items():
            self._loop.remove_signal_handler(number)
            signal.signal(number, handler or signal.SIG_DFL)
