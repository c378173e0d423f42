"""Which sessions hold the IPUs, of which there are `PAG_IPU_EMULATED_IPUS`."""

from __future__ import annotations

import threading
import weakref

from . import _settings
from .errors import user_line

_held: weakref.WeakKeyDictionary[object, tuple[int, str]] = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def needed(per_replica: int, replicas: int) -> int:
    """The size of the smallest device that fits, which is a power of two."""
    count, total = 1 << (per_replica * replicas - 1).bit_length(), _settings.count_ipus()
    if total is not None and count > total:
        raise RuntimeError(f"Failed to acquire device with {count} IPUs: PAG_IPU_EMULATED_IPUS is {total}.")
    return count


def acquire(session: object, count: int) -> None:
    """Where the SDK would wait up to 10,000 s for a device, this raises."""
    total = _settings.count_ipus()
    with _lock:
        others = list(_held.values())
        if total is not None and count + sum(held for held, _ in others) > total:
            holders = "; ".join(f"{held} by the session attached at {line}" for held, line in others)
            raise RuntimeError(
                f"Failed to acquire device with {count} IPUs: of PAG_IPU_EMULATED_IPUS={total}, these are held: "
                f"{holders or 'none'}. Leave a session's `with` block, or close() a trainer or compiled function."
            )
        _held[session] = count, "{}:{}".format(*user_line())


def release(session: object) -> None:
    with _lock:
        _held.pop(session, None)
