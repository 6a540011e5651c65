"""Chooses the seed of --split, so that the splits get their shares and no row changes sides unasked."""

import hashlib
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from seqcodecs import Error, Spec
from seqcodecs.columns import Array
from seqrecords.job.options import Options

_RULE = re.compile(r"--split (.*?)(?: --split-seed (\d+))? --split-by (.*)", re.DOTALL)
_BINS = 8192  # Python writes an integer of this many bits to JSON, but not one of twice as many.
_MAX_CHANCE = 1e-9  # That of refusing keys which were never split.
_MAX_LOST_FRACTION = 0.05  # Of a split's share.


class _Rule(NamedTuple):
    """The parts of `Options.split_rule`."""

    names: set[str]
    seed: int
    keys: list[str]


def _parse(text: str) -> _Rule:
    match = _RULE.fullmatch(text)
    if not match:
        raise Error(f"a spec has the split_rule {text!r}, which this seqrecords does not know")
    return _Rule({pair.partition("=")[0] for pair in match[1].split()}, int(match[2] or 0), shlex.split(match[3]))


def with_seed(
    options: Options, stored: Iterable[Spec], like: Iterable[Spec], inputs: Iterable[tuple[str, str]]
) -> Options:
    """Returns the options with the seed to use.

    `stored` has the specs that the rows are added to, and `inputs` the rule and name of each split that they are from.
    """
    splits_by_rule = defaultdict(set)
    for rule, split in inputs:
        if _may_have_same_key(options, _parse(rule).keys):
            splits_by_rule[rule].add(split)
    partial_rules = sorted(rule for rule, splits in splits_by_rule.items() if splits != _parse(rule).names)

    if stored_rules := [spec.split_rule for spec in stored]:
        # A dataset keeps its seed. If another is given, the comparison of the rules refuses it later.
        stored_seed = _parse(stored_rules[0]).seed if stored_rules[0] else 0
        is_kept = options.split_seed in (None, stored_seed)
        if not is_kept and not stored_rules[0]:
            raise Error("the output was written without --split-seed; leave that out to add to it")
        seed = stored_seed if is_kept else _seed_for_parts(options.split_seed, partial_rules)
        return replace(options, split_seed=seed or None)

    like_rule = next((spec.split_rule for spec in like), None)
    seed = options.split_seed
    if seed is None and (inherited := like_rule or min(splits_by_rule, default=None)):
        seed = _parse(inherited).seed
    seed = _seed_for_parts(seed, partial_rules)
    options = replace(options, split_seed=seed or None)
    if like_rule and seed == _parse(like_rule).seed and options.split_rule != like_rule:
        raise Error(
            f"the dataset of --like was written with {like_rule}. With other names, shares or keys, rows that it trains"
            " on would be held out here. Give the same, or another --split-seed to divide the rows anew"
        )
    return options


def _may_have_same_key(options: Options, keys: Collection[str]) -> bool:
    return options.transform is not None or any(options.name_in_input(key) in keys for key in options.split_by)


def _seed_for_parts(given: int | None, rules: list[str]) -> int | None:
    """Returns a seed other than those by which `rules` chose the input. Its hashes for those are in a narrow range."""
    if not rules or given not in (None, *(_parse(rule).seed for rule in rules)):
        return given
    return int(hashlib.sha256("\n".join(rules).encode()).hexdigest()[:12], 16)


def bins_of(hashes: Array) -> int:
    """Divides [0, 1) into equal bins, and returns an integer with a set bit for each bin that has one of the hashes."""
    is_used = np.zeros(_BINS, np.bool_)
    is_used[(hashes * _BINS).astype(np.intp)] = True
    return int.from_bytes(np.packbits(is_used, bitorder="little").tobytes(), "little")


def require_shares(options: Options, key_bins: int) -> None:
    """Refuses keys that an earlier split by the same hash has chosen. Their hashes leave a gap that chance would not.

    It looks at distinct keys and not at rows, so a few keys or one frequent key pass.
    """
    bits, used = f"{key_bins:0{_BINS}b}"[::-1], key_bins.bit_count()
    for gap in re.finditer("0+", bits) if used else ():
        # These are two upper bounds for the chance that `used` random bins all miss one range of this length.
        length = len(gap[0])
        log_chance = min(used * math.log1p(-length / _BINS), length * math.log1p(-used / _BINS))
        if log_chance + math.log(used + 1) > math.log(_MAX_CHANCE):
            continue
        start = 0.0
        for _, share in sorted(options.split.items()):
            lost = min(start + share, gap.end() / _BINS) - max(start, gap.start() / _BINS)
            if lost > _MAX_LOST_FRACTION * share:
                raise Error(
                    "the splits would not get their shares: the input was itself chosen by a split by"
                    f" {', '.join(options.split_by)}, with the same seed. Give --split-seed with a number that these"
                    " rows were never split by; nothing is committed"
                )
            start += share
