"""Stands in for the C++ core, and hands each call to another build of it, in another process.

So the same tests, with PyTorch and transformers as their oracles, run on Arm and under sanitizers.
"""

import pickle
import shlex
import subprocess
import sys
import threading
from pathlib import Path

WORKER = Path(__file__).with_name("core_worker.py")


def use_remote_core(python, folder):
    """`python` is a command that can import the `_native` in the folder."""
    connection = Connection([*shlex.split(python), "-P", WORKER, folder])
    sys.modules["draftline_kernels.cpu._native"] = Remote(connection, None)


class Connection(threading.local):
    """Each thread has a worker of its own, since one may wait for another in the middle of a call."""

    def __init__(self, command):
        self.dropped, self._functions = [], []
        self._worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(self, owner, name, arguments=None):
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        kind, value = self._exchange((dropped, owner.key, name, self._packed(arguments)))
        while kind == "visit":
            function, rows = value
            self._functions[function](rows)
            kind, value = self._exchange(rows)
        if kind == "error":
            raise value
        if kind == "method":
            return lambda *arguments: self.ask(owner, name, arguments)
        return Remote(self, value) if kind == "object" else value

    def _exchange(self, message):
        try:
            pickle.dump(message, self._worker.stdin)
            self._worker.stdin.flush()
            return pickle.load(self._worker.stdout)
        except (EOFError, BrokenPipeError):
            raise RuntimeError(f"the core ended with status {self._worker.wait()}: see its output") from None

    def _packed(self, value):
        if isinstance(value, tuple | list | range):
            return tuple(map(self._packed, value))
        if isinstance(value, Remote):
            return {"object": value.key}
        if callable(value):
            self._functions.append(value)
            return {"function": len(self._functions) - 1}
        return value


class Remote:
    def __init__(self, connection, key):
        self.key = key
        self._connection, self._dropped = connection, connection.dropped

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self._connection.ask(self, name)

    def __del__(self):
        self._dropped.append(self.key)
