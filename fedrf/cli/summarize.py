"""``fedrf summarize``."""

import logging
from argparse import Namespace
from dataclasses import replace

from fedrf import storage
from fedrf.cli.arguments import given
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, printable
from fedrf.once.invitation import Invitation
from fedrf.once.privacy import Budget
from fedrf.once.sites import own_options, summarize_files
from fedrf.once.streams import Files
from fedrf.once.summary import FORMAT
from fedrf.report.facts import bytes_text

logger = logging.getLogger("fedrf")


def _budget(flags: dict) -> Budget | None:
    if "epsilon" in flags or "delta" in flags:
        bounds = tuple(flags["label_range"]) if "label_range" in flags else None
        return Budget(flags.get("epsilon", 0.0), flags.get("delta", 0.0), tuple(flags.get("classes", ())), bounds)
    if "classes" in flags or "label_range" in flags:
        raise InputError("--classes and --label-range are for a private summary, which needs --epsilon and --delta.")
    return None


def summarize(arguments: Namespace) -> None:
    flags, out, path = vars(arguments), arguments.out, arguments.input
    budget = _budget(flags)
    storage.make_way(out, overwrite=flags.get("overwrite", False))
    invitation = Invitation.decode(arguments.invitation.read_bytes(), arguments.invitation)
    options = own_options(invitation.recipe, given(arguments, ReadOptions), ("label", "ignore", "missing"))
    files, name = Files(path, options, invitation.task), flags.get("name") or path.resolve().stem
    summary, notes = summarize_files(invitation, files, name, flags.get("device", "auto"), budget=budget)
    FORMAT.save(out, vars(replace(summary, shard_of=flags.get("shard_of", ""))))
    for note in notes:
        logger.warning("%s", note)
    promise = f"private with ε = {budget.epsilon:g} and δ = {budget.delta:g}" if budget else "with no privacy guarantee"
    print(printable(f"Read {path}: {files.reader.summary(invitation.layout.columns)}."))
    size, rows = bytes_text(out.stat().st_size), f"{'about ' * bool(budget)}{summary.rows:,}"
    print(printable(f"Wrote {out} ({size}) for {rows} rows, {promise}. To see what it holds: fedrf inspect {out}"))
