"""Chooses the seed of --split, so that the splits get their shares and no row changes sides unasked."""

import hashlib
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from seqcodecs import Error, Spec

from .options import Options

_RULE = re.compile(r"--split (.*?)(?: --split-seed (\d+))? --split-by (.*)", re.DOTALL)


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
