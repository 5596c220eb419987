"""A stand-in for CUDA graphs. It replays recorded calls on the very tensors and host values that
they had, runs no Python of the model, and refuses what a real recording would."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rwkvtrain.engine import capture
from rwkvtrain.ops.cpu import CpuBackend

WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}


# These two run for every op, where torch's pytree would take longer than the ops themselves.
def frozen(value):
    """The same memory, in the shape that it has now."""
    if isinstance(value, torch.Tensor):
        return value.data
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(frozen, value))
    return value


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


class Replayer(TorchDispatchMode):
    def __init__(self, backend_type=CpuBackend):
        super().__init__()
        self.backend_type = backend_type
        self.calls = None  # while recording: (function, arguments, keywords, new tensors)
        self.allocated = []
        self.replays = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.overloadpacket.__name__
        if self.calls is not None and name in WAITING:
            raise RuntimeError(f"{name} waits for the device")
        result = function(*arguments, **keywords)
        if self.calls is None or function.is_view or torch.Tag.inplace_view in function.tags:
            return result
        given = {x.untyped_storage().data_ptr() for x in tensors_in((arguments, keywords))}
        new = [
            None if x.untyped_storage().data_ptr() in given else x.data for x in tensors_in(result)
        ]
        self.allocated += [tensor for tensor in new if tensor is not None]
        if "empty" not in name:
            self.calls.append((function, frozen(arguments), frozen(keywords), new))
        return result

    @contextmanager
    def session(self):
        real = self.backend_type.launch

        def launch(*arguments, **keywords):
            calls, self.calls = self.calls, None
            if calls is not None:
                calls.append((real, frozen(arguments), frozen(keywords), []))
            real(*arguments, **keywords)
            self.calls = calls

        with self, patch.object(self.backend_type, "launch", launch):
            yield
        for tensor in self.allocated:  # a real recording computes nothing
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)

    def begin(self):
        assert self.calls is None
        self.calls = []

    def end(self):
        calls, self.calls = self.calls, None

        @torch.no_grad()
        def replay():
            self.replays += 1
            for function, arguments, keywords, buffers in calls:
                results = tensors_in(function(*arguments, **keywords))
                for buffer, result in zip(buffers, results, strict=True):
                    if buffer is not None:
                        buffer.copy_(result)

        return replay


def standing_in(recorder=None):
    """Within this, runs on the CPU use graphs as they would on a GPU."""
    return patch.object(capture, "recorder_for", lambda _: recorder or Replayer())
