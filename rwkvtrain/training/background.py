"""Work that goes on beside training, one job after the other."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor


class Background:
    """After a job has failed, the later ones are dropped: they may count on its result."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="saving")
        self._latest: Future[None] | None = None
        self._abandoned = threading.Event()

    def submit(self, job: Callable[[], object]) -> None:
        self._latest = self._thread.submit(self._run, job)

    def wait(self) -> None:
        if self._latest:
            self._latest.result()

    def leave_if_abandoned(self) -> None:
        """For a long job to call now and then."""
        if self._abandoned.is_set():
            raise CancelledError

    def close(self, abandon: bool) -> None:
        """No job outlives this, even if the wait for them is interrupted."""
        try:
            if not abandon:
                self.wait()
        finally:
            self._abandoned.set()
            self._thread.shutdown(cancel_futures=True)

    def _run(self, job: Callable[[], object]) -> None:
        if self.failure is None:
            try:
                job()
            except Exception as error:
                self.failure = error
