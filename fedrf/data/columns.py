"""Matching one side's columns with another's."""

from collections.abc import Collection
from difflib import get_close_matches

from fedrf.data.formats.blocks import are_sparse
from fedrf.errors import InputError, listing

_FEW_NAMES = 20  # Among more, as between two lists of genes, some names are alike by chance.


def check_columns(
    name: object, columns: Collection[str] | None, other: object, wanted: Collection[str] | None, *, exact: bool = True
) -> None:
    """Refuse columns that are not those wanted, in any order. None stands for images."""
    if columns is None or wanted is None:
        if columns is not wanted:
            pictures, table = (name, other) if columns is None else (other, name)
            raise InputError(f"{pictures} has images, but {table} has columns.")
        return
    have, want = set(columns), set(wanted)
    lacking = [column for column in wanted if column not in have]
    extra = [column for column in columns if column not in want]
    if (not lacking or (are_sparse(columns) and are_sparse(wanted))) and not (extra and exact):
        return
    if all(column.isdigit() for column in have | want) and len(have) != len(want):
        raise InputError(
            f"{name} has {len(have):,} columns, but {other} has {len(want):,}. If samples are columns, transpose them."
        )
    differences = [f"{verb} {listing(names)}" for verb, names in (("lacks", lacking), ("also has", extra)) if names]
    if not extra:
        way_out = "Pass --missing mean to go on without" + (", or --ignore to leave it out everywhere" if exact else "")
    elif not lacking:
        way_out = "Pass --missing mean to let the others go on without, or --ignore or --label to leave it out"
    else:
        way_out = "Columns are matched by name" + (": rename them, or pass --ignore or --label" if exact else "")
    raise InputError(f"{name} does not have the columns of {other}: it {' and '.join(differences)}. {way_out}.")


def only_lacks(columns: Collection[str], wanted: Collection[str]) -> bool:
    """Whether some of the wanted columns are absent, and none of the others could be one of them, misspelt."""
    lacking = [name.casefold() for name in set(wanted).difference(columns)]
    extra = [name.casefold() for name in set(columns).difference(wanted)]
    if not 0 < len(lacking) < len(wanted):
        return False
    if len(lacking) > _FEW_NAMES or len(extra) > _FEW_NAMES:
        return set(lacking).isdisjoint(extra)
    return not any(get_close_matches(name, extra) for name in lacking)


def check_first_index(name: object, columns: Collection[str], other: object, wanted: Collection[str]) -> list[str]:
    """libsvm counts its columns from 1, and scikit-learn from 0. Refuses, or warns, if two sides seem to differ."""
    if not (are_sparse(columns) and are_sparse(wanted)) or ("0:" in columns) == ("0:" in wanted):
        return []
    sides = [(name, columns), (other, wanted)]
    (from_0, its_columns), (from_1, their_columns) = sides if "0:" in columns else sides[::-1]
    way_out = "Save both with the same first index, as with zero_based=False in scikit-learn"
    if _last_index(their_columns) == _last_index(its_columns) + 1:
        raise InputError(f"{from_0} counts its columns from 0, and {from_1} from 1. {way_out}.")
    return [f"{from_0} has a column 0, and {from_1} has none. If that counts from 1, all columns are off. {way_out}."]


def _last_index(columns: Collection[str]) -> int:
    return max(int(name[:-1]) for name in columns)
