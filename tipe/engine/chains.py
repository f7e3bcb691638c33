"""Runs neighbouring kernels that keep channels apart a few channels at a time, so that their data stays in the cache.

BatchNorm, activations, sums, pools and depthwise convolutions do little with each number. On a large tensor each would
wait for memory, but in a chain only the first does. The results are the same bits either way.
"""

import itertools
from collections.abc import Sequence

from tipe.engine import machine
from tipe.ops.tape import Call
from tipe.support.threads import get_num_threads

STREAMS = 8  # tensors whose share of a chain's item should fit in L2 together
LARGE = 2  # times L2, from which a tensor is worth a chain; from a half to 2, the speed is the same
ITEMS = 8  # for each thread, if there are the channels


def chained(calls: Sequence[Call]) -> list[list[Call]]:
    """The calls, in groups. Small tensors are left alone: they are in the cache, and a bundle stays with its core."""
    groups: list[list[Call]] = []
    for count, same in itertools.groupby(calls, lambda call: call.channels and call.channels.count):
        run = list(same)
        is_large = count and 2 * count > get_num_threads() and 4 * count * widest(run) > LARGE * machine.cache_bytes()
        groups += [run] if is_large else [[call] for call in run]
    return groups


def widest(calls: Sequence[Call]) -> int:
    return max(call.channels.floats for call in calls if call.channels)


def channels_at_a_time(calls: Sequence[Call]) -> int:
    assert calls[0].channels
    shared_out = calls[0].channels.count // (ITEMS * get_num_threads())
    return max(1, min(machine.cache_bytes() // (4 * STREAMS * widest(calls)), shared_out))
