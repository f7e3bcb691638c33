"""Groups consecutive per-channel kernels into chains, which run a few channels at a time to keep their data in cache.

A kernel is per-channel if it never mixes channels: BatchNorm, activations, sums, pooling and depthwise convolutions.
These do little with each number, so on a large tensor each would wait for memory. In a chain, only the first does.
The results are the same bits either way.
"""

import itertools
from collections.abc import Sequence

from tipe.engine import machine
from tipe.ops.tape import Call
from tipe.support.memory import FLOAT_BYTES
from tipe.support.threads import get_num_threads

TENSORS_IN_CACHE = 8  # the current channels of this many tensors should fit in L2 together
LARGE_TENSOR_IN_CACHES = 2  # a tensor over this many times L2 is worth a chain; from 0.5 to 2, the speed is the same
WORK_ITEMS_PER_THREAD = 8  # if there are enough channels for that


def group_into_chains(calls: Sequence[Call]) -> list[list[Call]]:
    """Split the calls into groups, in order. Each group is either a chain or a single call.

    A chain is a run of per-channel calls (which never mix channels) with the same number of channels, on large
    tensors. It takes a few channels at a time through all its calls, so that those stay in the cache.
    """
    groups: list[list[Call]] = []
    for channel_count, neighbours in itertools.groupby(calls, channel_count_of):
        run = list(neighbours)
        if channel_count and is_worth_chaining(run, channel_count):
            groups.append(run)
        else:
            groups += [[call] for call in run]
    return groups


def channel_count_of(call: Call) -> int | None:
    """Return the number of channels that a per-channel call works on, or None if the call is not per-channel.

    A per-channel call, such as BatchNorm or pooling, treats each channel independently of the others.
    """
    return call.channels.count if call.channels else None


def is_worth_chaining(calls: Sequence[Call], channel_count: int) -> bool:
    """Return whether consecutive kernel calls, which never mix channels, should run as a chain.

    A chain takes a few channels at a time through all the calls, so that the data stays in the L2 cache. The threads
    then share out the channels, so there must be enough for over half of them. And the largest tensor must be over
    LARGE_TENSOR_IN_CACHES times the size of L2: a smaller one stays in the cache anyway. Both limits are heuristics.
    """
    if 2 * channel_count <= get_num_threads():
        return False
    return channel_count * largest_channel_bytes(calls) > LARGE_TENSOR_IN_CACHES * machine.cache_bytes()


def largest_channel_bytes(calls: Sequence[Call]) -> int:
    """Return the bytes in one channel, over the whole batch, of the largest tensor that the calls work on.

    Only the calls that treat channels independently count. Their `channels.floats` is the size of one channel.
    """
    return FLOAT_BYTES * max(call.channels.floats for call in calls if call.channels)


def channels_at_a_time(calls: Sequence[Call]) -> int:
    """Return how many channels go through a chain together: few enough to fit in L2, and to give every thread work.

    A chain is consecutive kernel calls that never mix channels, so a few channels can pass through them all while in
    the cache. As heuristics, those channels of TENSORS_IN_CACHE tensors should fit in L2 together, and each thread
    should get WORK_ITEMS_PER_THREAD such sets of channels.
    """
    assert calls[0].channels
    limit_from_cache = machine.cache_bytes() // (TENSORS_IN_CACHE * largest_channel_bytes(calls))
    limit_from_threads = calls[0].channels.count // (WORK_ITEMS_PER_THREAD * get_num_threads())
    return max(1, min(limit_from_cache, limit_from_threads))
