"""Give back the pages that reading a mapped weight brought in, so that a model never piles up."""

import mmap
import sys
from ctypes import CDLL, c_size_t, c_void_p

import psutil
from torch import Tensor


class MappedFiles:
    """The files that are mapped now, and unchanged: a page of those can always be read again."""

    def __init__(self) -> None:
        self._spans = []
        if sys.platform == "linux":
            for mapping in psutil.Process().memory_maps(grouped=False):
                if mapping.path.startswith("/") and not mapping.anonymous:
                    self._spans.append(range(*(int(end, 16) for end in mapping.addr.split("-"))))

    def release(self, tensor: Tensor) -> None:
        """Does nothing to a tensor that lies anywhere else."""
        start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
        end = tensor.data_ptr() + tensor.nbytes
        stop = end - end % mmap.PAGESIZE
        if start < stop and any(start in span and stop <= span.stop for span in self._spans):
            CDLL(None).madvise(c_void_p(start), c_size_t(stop - start), mmap.MADV_DONTNEED)
