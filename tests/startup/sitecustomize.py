"""Every Python that the tests start imports this first: conftest.py puts it on PYTHONPATH.

Importing torch makes about a million lasting objects. The collector would walk through them again
and again as they are made, and several times more on the way out.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
