"""Runs the C++ kernels in a second Python, under an emulator, while the tests and their references run here.

Calls are forwarded as they are, so nothing here knows a kernel's name or signature. The other side runs this
file as a script, and needs only NumPy.
"""

import atexit
import importlib
import io
import pickle
import shlex
import subprocess
import sys
import threading
from functools import partial

import numpy as np

_ALIGNMENT = 64  # kernels choose their path by it


def _elements(shape, strides):
    """How many elements lie between a tensor's first and its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _dumps(value, persistent_id):
    pickler = pickle.Pickler(buffer := io.BytesIO())
    pickler.persistent_id = persistent_id
    pickler.dump(value)
    return buffer.getvalue()


def _loads(data, persistent_load):
    unpickler = pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = persistent_load
    return unpickler.load()


def _is_capsule(value):
    return type(value).__name__ == "PyCapsule"


class _Handle(int):
    """Stands for an opaque object that a kernel returned, such as its tables."""


class Library:
    """Stands in for the module `name`, which the Python of `command` imports from `folder`."""

    def __init__(self, command, folder, name):
        self._process = subprocess.Popen(
            [*shlex.split(command), __file__, folder, name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        atexit.register(self._process.communicate)  # which ends it
        self._lock = threading.Lock()
        self.never_called = set(self._receive())

    def __getattr__(self, kernel):
        return partial(self._call, kernel)

    def _call(self, kernel, *arguments):
        import torch

        memories = []

        def describe(value):
            if not _is_capsule(value):
                return int(value) if isinstance(value, _Handle) else None
            tensor = torch.from_dlpack(value)
            shape, strides = tuple(tensor.shape), tensor.stride()
            memories.append(tensor.as_strided([_elements(shape, strides)], [1]).numpy())
            return memories[-1], tensor.data_ptr() % _ALIGNMENT, shape, strides

        def plain(value):  # the other side cannot import the project's named tuples
            return [plain(item) for item in value] if isinstance(value, tuple | list) else value

        self.never_called.discard(kernel)
        with self._lock:
            pickle.dump(_dumps((kernel, plain(arguments)), describe), self._process.stdin)
            self._process.stdin.flush()
            result, writes = _loads(self._receive(), _Handle)
        for index, changed, values in writes:  # only what was written, since arguments may overlap
            memories[index].view(np.uint8)[changed] = values
        if isinstance(result, Exception):
            raise result
        return result

    def _receive(self):
        try:
            return pickle.load(self._process.stdout)
        except EOFError:
            raise RuntimeError(f"the emulated kernels ended with status {self._process.wait()}") from None


def _answer(library, request, handles):
    memories = []

    def rebuild(description):
        if isinstance(description, int):
            return handles[description]
        values, misalignment, shape, strides = description
        room = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
        memory = room[(misalignment - room.ctypes.data) % _ALIGNMENT :][: values.nbytes]
        memory[:] = before = values.view(np.uint8)
        memories.append((memory, before))
        steps = [stride * values.itemsize for stride in strides]
        return np.lib.stride_tricks.as_strided(memory.view(values.dtype), shape, steps).__dlpack__()

    def keep(value):
        return handles.append(value) or len(handles) - 1 if _is_capsule(value) else None

    kernel, arguments = _loads(request, rebuild)
    try:
        result = getattr(library, kernel)(*arguments)
    except Exception as error:
        result = error
    writes = [
        (index, changed, memory[changed])
        for index, (memory, before) in enumerate(memories)
        if (changed := memory != before).any()
    ]
    return _dumps((result, writes), keep)


def _serve(folder, name):
    sys.path.insert(0, folder)
    library, handles = importlib.import_module(name), []
    answer = [kernel for kernel in dir(library) if not kernel.startswith("_")]
    while True:
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.flush()
        if not sys.stdin.buffer.peek(1):
            return
        answer = _answer(library, pickle.load(sys.stdin.buffer), handles)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
