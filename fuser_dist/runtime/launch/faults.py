"""Ends the whole job when one rank fails, and says once which rank it was and why.

A launcher ends a job as soon as one rank exits non-zero. So a failing rank must exit without
waiting for anyone, and those that only lost it must not speak over it.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import TracebackType

import torch.distributed as dist

from host_ir import Network, RankLost

_GRACE = 3.0
"""The seconds for which a rank that has nothing to say lets another speak."""


def watch(network: Network, store: dist.Store) -> None:
    def on_error(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        if issubclass(kind, KeyboardInterrupt):
            os._exit(130)
        # Behind a link that is cut, a call to the store never returns.
        nearest = error.rank if isinstance(error, RankLost) else network.rank
        threading.Timer(3 * _GRACE, _leave, [_report(network, error, nearest)]).start()
        report = _report(network, error, _culprit(network, store, error))
        if not _is_first(network, store, error):
            time.sleep(_GRACE)
            report = ""
        _leave(report)

    sys.excepthook = on_error
    threading.Thread(target=_post_waits, args=(network, store), daemon=True).start()


def end_job(error: BaseException) -> None:
    """For an error that is found when the program has ended, and can no longer be raised."""
    sys.excepthook(type(error), error, error.__traceback__)


def _leave(report: str) -> None:
    try:
        sys.stdout.flush()
        print(report, end="", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def _culprit(network: Network, store: dist.Store, error: BaseException) -> int:
    """The rank at the end of the chain of those that wait for one another."""
    if not isinstance(error, RankLost):
        return network.rank
    chain = [network.rank, error.rank]
    with suppress(RuntimeError):
        while store.check([key := f"waits/{chain[-1]}"]) and (awaited := store.get(key)):
            if int(awaited) in chain:
                break
            chain.append(int(awaited))
    return chain[-1]


def _report(network: Network, error: BaseException, culprit: int) -> str:
    if not isinstance(error, RankLost):
        cause = "failed:\n" + "".join(traceback.format_exception(error)).rstrip()
    elif error.timed_out:
        cause = f"stalled or is cut off: no answer in {network.timeout:g} s (FUSER_TIMEOUT)"
    else:
        cause = "left the job while the others still needed it"
    return f"fuser_dist: rank {culprit} {cause}\n"


def _is_first(network: Network, store: dist.Store, error: BaseException) -> bool:
    try:
        return store.add("failures", 1) == 1
    except RuntimeError:
        if not isinstance(error, RankLost):
            return True
    # The store went with rank 0. Had that failed, it has spoken and the launcher now ends us.
    time.sleep(_GRACE)
    return network.rank == 1


def _post_waits(network: Network, store: dist.Store) -> None:
    """Tells whom this rank has waited for longest, so that blame can pass on to that one."""
    posted = ""
    with suppress(RuntimeError):
        while True:
            time.sleep(min(network.timeout / 8, 10))
            since, rank = min(Network.waits.copy().values(), default=(0, ""))
            awaited = str(rank) if time.monotonic() - since > network.timeout / 8 else ""
            if awaited != posted:
                store.set(f"waits/{network.rank}", posted := awaited)
