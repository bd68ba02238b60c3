"""``fedrf summarize``."""

from argparse import Namespace
from dataclasses import replace

from fedrf.cli.arguments import given
from fedrf.cli.output import output_file, say, warn
from fedrf.cli.public import reading_options
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.errors import InputError
from fedrf.once.invitation import Invitation
from fedrf.once.privacy import Budget
from fedrf.once.private_summary import public_options
from fedrf.once.summary import FORMAT
from fedrf.report.facts import bytes_text
from fedrf.run.once_steps import own_options, summarize_files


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
    invitation = Invitation.decode(arguments.invitation.read_bytes(), arguments.invitation)
    options = own_options(invitation.recipe, given(arguments, ReadOptions), ("label", "ignore", "missing"))
    options = reading_options(arguments, options, "--epsilon", budget is not None)
    if budget:
        options = public_options(options, invitation, budget)
    with output_file(arguments, path, options) as partial:
        reader, name = Reader(path, options), flags.get("name") or path.resolve().stem
        summary, notes = summarize_files(invitation, reader, name, flags.get("device", "auto"), budget=budget)
        FORMAT.save(partial, replace(summary, shard_of=flags.get("shard_of", "")).state())
    warn(notes)
    promise = f"private with ε = {budget.epsilon:g} and δ = {budget.delta:g}" if budget else "with no privacy guarantee"
    size, rows = bytes_text(out.stat().st_size), f"{'about ' if budget else ''}{summary.rows:,}"
    say(f"Read {path}: {reader.summary(invitation.layout.columns)}.")
    say(f"Wrote {out} ({size}) for {rows} rows, {promise}. To see what it holds: fedrf inspect {out}")
