"""Runs a `Proxy` in its own process, where it does not need the Python lock of its client."""

import pickle
import subprocess
import sys
import threading
from pathlib import Path

from tests.services.stores.proxy import Proxy


class ProxyProcess:
    """A proxy with the interface of `Proxy`, and two differences.

    `requests` is a copy, so use `clear` to empty it. `fault` is copied when it is set, with the values that it uses, so
    it neither sees nor makes later changes in this process.
    """

    def __init__(self, server_port, latency=0.0, fault=None):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(server_port)],
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.port = self._call("__getattribute__", "port")
        self.latency = latency
        self.fault = fault

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def __setattr__(self, name, value):
        if name in ("latency", "fault"):
            self._call("__setattr__", name, value)
        super().__setattr__(name, value)

    @property
    def requests(self):
        return self._call("__getattribute__", "requests") if self._process.returncode is None else self._last_requests

    def clear(self):
        self._call("clear")

    def release(self):
        self._call("release")

    def close(self):
        if self._process.returncode is not None:
            return
        with self._process:
            try:
                self._last_requests = self.requests
                self._call("close")
            finally:
                self._process.kill()

    def _call(self, method, *arguments):
        """Calls a method of the proxy in the other process."""
        pickler = pickle
        if any(map(callable, arguments)):
            from pyspark import cloudpickle as pickler  # It can send lambdas, but takes a while to import.
        with self._lock:
            self._process.stdin.write(pickler.dumps((method, arguments)))
            self._process.stdin.flush()
            result = pickle.load(self._process.stdout)
        if isinstance(result, Exception):
            raise result
        return result


def _serve(server_port):
    with Proxy(server_port) as proxy:
        while sys.stdin.buffer.peek(1):
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = getattr(proxy, method)(*arguments)
            except Exception as error:
                result = error
            if isinstance(result, list):
                result = result.copy()  # Other threads append to it.
            sys.stdout.buffer.write(pickle.dumps(result))
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
