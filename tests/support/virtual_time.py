"""An event loop with no I/O, whose clock moves only when a test moves it."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0
        self._selector = self
        self._errors = []
        self.set_exception_handler(lambda _, context: self._errors.append(context.get("exception")))

    def time(self):
        return self.now

    def run_ready(self):
        """Runs until every task waits for something that is not due yet. Raises their errors."""
        while self._ready or (self._scheduled and self._scheduled[0].when() <= self.now):
            self.stop()
            self.run_forever()
        if error := next(filter(None, self._errors), None):
            raise error

    def select(self, timeout):
        return []

    def _process_events(self, events):
        pass

    def __del__(self):
        """It has nothing to close."""
