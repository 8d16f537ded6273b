"""Brings the ranks together: those that torchrun started, or ones that the first rank starts here."""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.rendezvous import rendezvous

from draftline_engine.errors import LoadError, first_line
from draftline_engine.parallel.group import Group
from draftline_engine.parallel.placement import VARIABLES, Placement
from draftline_engine.parallel.ranks import ALONE, Ranks
from draftline_engine.parallel.watchdog import Watchdog
from draftline_engine.settings import EngineSettings
from draftline_kernels import Backend

JOINING_TIME = timedelta(minutes=5)
LOOPBACK = "127.0.0.1"

_followers: list[subprocess.Popen[bytes]] = []  # Each ends when its standard input closes.
_watchdogs: list[Watchdog] = []  # Of this process, once it has loaded as a rank.


@contextmanager
def join_ranks(settings: EngineSettings, backend: Backend, placement: Placement) -> Iterator[Ranks]:
    """Wraps the loading. If that fails, the followers exit quietly, and the first rank reports why."""
    if placement.world_size == 1:
        yield ALONE
        return
    if distributed.is_initialized():
        raise LoadError("this process is a rank already: load each tensor-parallel engine in its own")
    with ExitStack() as on_failure:
        on_failure.callback(_dismiss_followers)
        try:
            store = _start_followers(settings) if placement.starts_others else _find_store(placement)
            distributed.init_process_group(
                "gloo",
                store=store,
                rank=placement.rank,
                world_size=placement.world_size,
                timeout=JOINING_TIME,
            )
            watchdog = Watchdog(placement.rank)
            on_failure.callback(watchdog.stop)
            group = Group(placement, backend, watchdog)
        except (RuntimeError, ValueError) as error:
            raise LoadError(f"the ranks did not meet ({first_line(error)}): see their output") from error
        yield group
        on_failure.pop_all()
    watchdog.watch_device(backend)
    _watchdogs.append(watchdog)
    sys.excepthook = _exit_at_once
    atexit.register(dismiss_ranks)


def dismiss_ranks() -> None:
    """On the first rank, before it exits: any others exit with 0. It takes up to a second."""
    for watchdog in _watchdogs:
        watchdog.dismiss_others()


def _exit_at_once(*error: Any) -> None:
    """Python's own shutdown could wait for NCCL for ever, and nobody would learn that this rank is lost."""
    traceback.print_exception(*error)
    os._exit(1)


def _find_store(placement: Placement) -> Store:
    store: Store
    store, _, _ = next(rendezvous("env://", placement.rank, placement.world_size, timeout=JOINING_TIME))
    store.set(f"arrived/{placement.rank}", "")
    return store


def _start_followers(settings: EngineSettings) -> Store:
    """Ranks on one machine listen only on loopback."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    listener, ranks = socket.create_server((LOOPBACK, 0)), settings.tensor_parallel
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, ranks, True, JOINING_TIME, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    for rank in range(1, ranks):
        environment = os.environ | dict(zip(VARIABLES, map(str, (rank, ranks, rank, ranks)), strict=True))
        environment |= {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
        command = [sys.executable, "-P", "-m", "draftline_engine.follower"]
        follower = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, bufsize=0)
        pickle.dump(settings, follower.stdin)  # type: ignore[arg-type]  # It is a pipe.
        _followers.append(follower)
    while not store.check([f"arrived/{rank}" for rank in range(1, ranks)]):
        if any(follower.poll() is not None for follower in _followers):
            raise RuntimeError("one ended as it started")
        time.sleep(0.1)
    return store


def _dismiss_followers() -> None:
    while _followers:
        _followers.pop().communicate()
