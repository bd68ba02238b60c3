"""One list of classes from those of several sites, for every method."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations

from fedrf.data.formats.cells import class_key, looks_numeric, natural
from fedrf.data.options import MAX_CLASSES
from fedrf.errors import InputError, gather, listing, quote

_ANSWERS = ({"0", "1"}, {"no", "yes"}, {"n", "y"}, {"f", "t"})


def alike(names: Collection[str]) -> list[list[str]]:
    """Groups of names that differ only in case, spacing, a full stop or leading zeros."""
    groups = defaultdict(list)
    for name in sorted(names):
        folded = unicodedata.normalize("NFKC", name).casefold()
        groups[name.lstrip("0") if name.isdigit() else re.sub(r"[ _]|\.$", "", folded)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def shifted(classes: Collection[str], others: Collection[str]) -> bool:
    """Whether one set of classes counts from 0 where the other counts from 1."""
    counts = [{str(number + start) for number in range(len(classes))} for start in (0, 1)]
    return len(classes) > 1 and [set(classes), set(others)] in (counts, counts[::-1])


def places_in(classes: Sequence[str], own: Sequence[str]) -> list[int]:
    """For each of the ``classes``, its place among a site's ``own``, or -1."""
    known = set(classes)
    places = {name if name in known else class_key(name): place for place, name in enumerate(own)}
    return [places.get(name, -1) for name in classes]


def merge_classes(
    by_site: Mapping[str, Collection[str]], task: str, outputs: int | None, *, is_private: bool = False
) -> tuple[list[str], list[str]]:
    """The classes of all sources, in order, and warnings.

    Args:
        outputs: If classes are the numbers of a model's outputs, how many the user wants, or 0 for as many as occur.
        is_private: Whether privacy noise may have chosen the names. What it can cause is then no ground for refusal.
    """
    every = set().union(*by_site.values())
    # True and 1 are one class, unless one file of an earlier release has kept them apart.
    renamed = {name: class_key(name) for name in ("True", "False")} if every & {"0", "1"} else {}
    if any({name, key} <= set(own) for name, key in renamed.items() for own in by_site.values()):
        renamed = {}
    sets = {site: {renamed.get(name, name) for name in own} for site, own in by_site.items()}
    classes = sorted(set().union(*sets.values()), key=natural)
    if task == "regression":
        return classes, []
    try:
        notes = _spelling_notes(sets) + (_numbering_notes(sets) if task == "classification" else [])
    except InputError as error:
        if not is_private:
            raise
        notes = [f"{error} They are taken as different."]
    if outputs is not None and task == "classification":
        if 0 < outputs <= int(classes[-1]):
            raise InputError(f"The sources have the label {classes[-1]}, but num_classes is {outputs}.")
        classes = [str(number) for number in range(outputs or int(classes[-1]) + 1)]
    elif len(classes) > MAX_CLASSES:
        raise InputError(f"The sources have {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    if len(classes) == 1 and task == "classification" and not is_private:
        raise InputError(f"The sources have only the class {listing(classes)}. Training needs two classes or more.")
    return classes, gather(notes)


def _spelling_notes(sets: Mapping[str, set[str]]) -> list[str]:
    notes = []
    for group in alike(set().union(*sets.values())):
        if not any(own.issuperset(group) for own in sets.values()):
            places = (f"{quote(name)} at {next(site for site in sets if name in sets[site])}" for name in group)
            raise InputError(f"The classes {' and '.join(places)} differ only in spelling. Give them one name.")
        notes.append(f"The classes {listing(group)} are taken as different.")
    return notes


def _numbering_notes(sets: Mapping[str, set[str]]) -> list[str]:
    """Sites may each lack some classes. But two that share none have likelier named the same ones in two ways."""
    distinct = {frozenset(own): site for site, own in sets.items() if len(own) > 1}
    for one, other in combinations(distinct, 2):
        if shifted(one, other):
            low, high = (distinct[own] for own in ((one, other) if "0" in one else (other, one)))
            return [f"{low} numbers its classes from 0 and {high} from 1. They are matched by value."]
    for own, site in distinct.items():
        others = set().union(*(each for each in distinct if each != own))
        if not others or not own.isdisjoint(others):
            continue
        what = f"{site} has the classes {listing(sorted(own, key=natural))}, and the other sources have "
        what += listing(sorted(others, key=natural))
        are_numbers = [{looks_numeric(class_key(name)) for name in each} for each in (own, others)]
        are_answers = all({class_key(name).lower() for name in each} in _ANSWERS for each in (own, others))
        if are_answers or are_numbers in ([{True}, {False}], [{False}, {True}]):
            raise InputError(f"{what}. Classes are matched by name: give them the same names at every site.")
        return [f"{what}. They are all taken as different."]
    return []
