"""Work that must not see the state which torch and Python keep for the calling thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_new_thread[Result](function: Callable[[], Result]) -> Result:
    """Waits for `function` on a thread that no tracer, compiler, checkpoint or debugger of the caller's sees.

    Its tensors are ordinary ones, which a cache may keep. On the caller's thread one could come out fake
    (export), wrapped (torch.func), unfit for training (inference mode), or in a CUDA graph's pool.
    An executor would refuse work once the main thread has ended, as it may have in a server.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    (worker := threading.Thread(target=run)).start()
    worker.join()
    return future.result()
