"""Commands and flags, and the TOML file that can stand in for the flags."""

import argparse
import difflib
import re
import sys
import tomllib
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from fedrf.cli.info import fedrf_version
from fedrf.config import METHODS, ONE_ROUND, PRIORS, REHEARSED, TYPE_NAMES, Config
from fedrf.data import formats
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, printable, quote, reading

_EXAMPLES = {
    "demo": "fedrf demo",
    "train": "fedrf train clinics/ --target north --label diagnosis --ignore patient_id --out runs/north",
    "rehearse": "fedrf rehearse clinics/ --target north --label diagnosis",
    "invite": "fedrf invite north.csv --label diagnosis --ignore patient_id --out north.invitation",
    "summarize": "fedrf summarize south.csv --invitation north.invitation --label diagnosis --out south.summary",
    "adapt": "fedrf adapt north.csv south.summary east.summary --out runs/north",
    "inspect": "fedrf inspect south.summary",
    "predict": "fedrf predict runs/north new_patients.csv --id patient_id --out predictions.csv",
    "evaluate": "fedrf evaluate runs/north outcomes.csv --prior sources",
    "sketch": "fedrf sketch ours.parquet --like theirs.sketch --out ours.sketch",
    "mmd": "fedrf mmd january.csv february.csv --json",
    "info": "fedrf info",
}
_REQUIRED: dict[str, tuple[str, ...]] = {"train": ("target", "out"), "summarize": ("invitation", "out")}
_REQUIRED |= dict.fromkeys(("sketch", "invite", "adapt"), ("out",)) | {"rehearse": ("target",)}
# The TOML types that a flag accepts, by its type or, for a switch or a list, by its ``nargs``.
_TOML_TYPES: dict[object, tuple[type, ...]] = {int: (int,), float: (int, float), 0: (bool,), "+": (list, tuple)}
MAX_PERMUTATIONS = 100_000  # That of fk.two_sample_test, which takes seconds to import.
_INPUT = f"a file ({formats.NAMES}), a folder of them, or a folder of images"


class _Parser(argparse.ArgumentParser):
    """It keeps its flags by name, for the TOML file, and reports an error in one line."""

    def __init__(self, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def flag(self, name: str, help: str, group: Any = None, **options: Any) -> None:
        """A flag that is absent from the arguments unless it is given."""
        add = (group or self).add_argument
        self.flags[name] = add(f"--{name}", help=help.replace("%", "%%"), default=argparse.SUPPRESS, **options)

    def settings(self, title: str, kind: type, only: Collection[str] = ()) -> None:
        """A flag for each field of a dataclass."""
        group = self.add_argument_group(title)
        for setting in fields(kind):
            if only and setting.name not in only:
                continue
            default, help = setting.default, setting.metadata["help"]
            if isinstance(default, bool):
                options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
            elif isinstance(default, tuple):
                options = {"action": "extend", "nargs": "+", "metavar": "NAME"}
            else:
                help += f" (default: {default})" if default != "" else ""
                choices = setting.metadata.get("choices")
                metavar = None if choices else {int: "N", float: "X"}.get(type(default), "NAME")
                options = {"type": type(default), "choices": choices, "metavar": metavar}
            self.flag(setting.name.replace("_", "-"), help, group, **options)
        if kind is ReadOptions:
            self.flag("no-header", "the same as --header no: columns are named 0, 1, …", group, action="store_true")

    def public_settings(self, *names: str) -> None:
        """Flags for what is otherwise guessed from the rows, which a private file may not depend on."""
        group = self.add_argument_group("public settings, in place of guesses from the rows")
        if "columns" in names:
            help = "names or number of the columns that no header names: JSON lines, libsvm, lists, --no-header"
            self.flag("columns", help, group, action="extend", nargs="+", metavar="NAME")
        if "white" in names:
            help = "the value of a white pixel (default: 1 for floats, 65535 for 16 bits, and else 255)"
            self.flag("white", help, group, type=float, metavar="X")
        if "class-level" in names:
            help = "which level of folders, from 1, holds the classes (default: the first but for train or test)"
            self.flag("class-level", help, group, type=int, metavar="N")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message)}. See {self.prog} --help.\n")


def _add_training(command: Callable[[str, str], _Parser]) -> None:
    train = command("train", "train on the sources' labels, and adapt to the target")
    rehearse = command("rehearse", "forecast each method's score: each source in turn plays the target")
    for parser in (train, rehearse):
        parser.add_argument("data", type=Path, metavar="DATA", help="a folder with one file or folder per client")
        parser.flag("target", "the client to adapt to; it needs no labels (required)", metavar="NAME")
        choice = "the files or folders in DATA to take, by name or path, the target among them (default: all)"
        parser.flag("clients", choice, action="extend", nargs="+", metavar="NAME")
        cache = "keep prepared rows and a backbone's features here, for later runs"
        parser.flag("cache", cache, type=Path, metavar="DIR")
        parser.flag("quiet", "show no progress bar", action="store_true")
        parser.settings("reading the data", ReadOptions)

    train.flag("out", "the folder for the model, the report and the checkpoint (required)", type=Path, metavar="DIR")
    own = "a function of yours that returns a dict of fedrf.fit's extractor, head, loss, optimizer and so on"
    for parser in (train, rehearse):
        parser.flag("model", own, metavar="MODULE:FUNCTION")
    train.flag("resume", "go on from the checkpoint in DIR", action="store_true")
    train.flag("overwrite", "replace the run in DIR", action="store_true")
    train.flag("checkpoint-seconds", "time between checkpoints (default: 10)", type=float, metavar="X")
    train.settings("training", Config)

    methods = f"the methods to compare (default: those of {', '.join(REHEARSED)} that suit the data)"
    rehearse.flag("methods", methods, action="extend", nargs="+", choices=(*METHODS, ONE_ROUND), metavar="NAME")
    private = f"also rehearse {ONE_ROUND} with private summaries at each ε"
    rehearse.flag("epsilon", private, action="extend", nargs="+", type=float, metavar="X")
    bounds = "with --epsilon, public bounds on a regression's label"
    rehearse.flag("label-range", bounds, type=float, nargs=2, metavar=("LOW", "HIGH"))
    rehearse.flag("json", "print JSON", action="store_true")
    shared = {setting.name for setting in fields(Config)} - {"method", "adapt", "target_labels", "holdout"}
    rehearse.settings("training", Config, shared)


def _add_one_round(command: Callable[[str, str], _Parser]) -> None:
    invite = command("invite", "at the target: write the file that tells the sources which sums to send")
    invite.add_argument("target", type=Path, metavar="TARGET", help=_INPUT)
    ranges = "a TOML file of public ranges and categories, to use in place of the target's rows"
    invite.flag("ranges", ranges, type=Path, metavar="FILE")
    invite.public_settings("columns")
    invite.settings("the features", Config, ("task", "num_frequencies", "backbone", "seed"))

    summarize = command("summarize", "at a source: answer an invitation with sums over all rows")
    summarize.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    summarize.flag("invitation", "the target's file (required)", type=Path, metavar="FILE")
    summarize.flag("name", "what the summary calls its source (default: the name of INPUT)", metavar="NAME")
    summarize.flag("shard-of", "INPUT is one part of this source, and the target is to merge them", metavar="NAME")
    group = summarize.add_argument_group("privacy")
    private = "make the whole file (ε, δ)-differentially private; needs --delta"
    summarize.flag("epsilon", private, group, type=float, metavar="X")
    summarize.flag("delta", "δ, well below one over the number of rows", group, type=float, metavar="X")
    public = "the public names of the classes (default: spend a fifth of ε on choosing those that may be told)"
    summarize.flag("classes", public, group, action="extend", nargs="+", metavar="NAME")
    bounds = "public bounds on a regression's label, to which it is clipped"
    summarize.flag("label-range", bounds, group, type=float, nargs=2, metavar=("LOW", "HIGH"))
    summarize.public_settings("white", "class-level")

    for parser in (invite, summarize):
        parser.flag("out", "the file to write (required)", type=Path, metavar="FILE")
        parser.flag("overwrite", "replace FILE", action="store_true")

    adapt = command("adapt", "at the target: make the model and its report from the sources' summaries")
    adapt.add_argument("target", type=Path, metavar="TARGET", help=_INPUT)
    adapt.add_argument("summaries", type=Path, nargs="+", metavar="SUMMARY", help="the sources' files, in any order")
    adapt.flag("out", "the folder for the model and the report (required)", type=Path, metavar="DIR")
    adapt.flag("overwrite", "replace the run in DIR", action="store_true")
    adapt.flag("invitation", "the file that was sent, if TARGET has changed since", type=Path, metavar="FILE")

    adapt.settings("adapting", Config, ("adapt", "target_labels"))

    for parser in (invite, summarize, adapt):
        parser.settings("reading the data", ReadOptions)
        parser.settings("computing", Config, ("device",))

    inspect = command("inspect", "say in words all that an invitation, a summary or a sketch holds")
    inspect.add_argument("file", type=Path, metavar="FILE", help="an invitation, a summary or a sketch")
    inspect.flag("json", "print every number, as JSON", action="store_true")


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    root = _Parser(
        prog="fedrf",
        description="Federated domain adaptation with random-feature MMD.",
        epilog="examples:\n  " + "\n  ".join(_EXAMPLES.values()),
    )
    root.add_argument("--version", action="version", version=f"fedrf {fedrf_version()}")
    subparsers = root.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands: dict[str, _Parser] = {}

    def command(name: str, help: str) -> _Parser:
        description = f"{help[0].upper()}{help[1:]}."
        parser = subparsers.add_parser(
            name, help=help, description=description, epilog=f"example:\n  {_EXAMPLES[name]}"
        )
        if name not in ("demo", "info", "inspect"):
            parser.add_argument(
                "--config", type=Path, metavar="FILE", help="a TOML file of flags; those given here win"
            )
        commands[name] = parser
        return parser

    demo = command("demo", "adapt among four clients that hold distorted digits; needs no download")
    demo.flag("out", "keep the data and the runs in this folder", type=Path, metavar="DIR")

    _add_training(command)
    _add_one_round(command)

    predict = command("predict", "write each row's class and probabilities as CSV")
    predict.add_argument("run", type=Path, metavar="DIR", help="the folder that fedrf train wrote")
    predict.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    predict.flag("out", "write here rather than to standard output", type=Path, metavar="FILE")
    predict.flag("overwrite", "replace FILE", action="store_true")
    predict.flag("id", "the column that names the rows (default: their numbers, from 0)", metavar="NAME")

    evaluate = command("evaluate", "score a model on labelled rows")
    evaluate.add_argument("run", type=Path, metavar="DIR", help="the folder that holds the model")
    evaluate.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    evaluate.flag("json", "print JSON", action="store_true")

    for parser in (predict, evaluate):
        parser.flag("model", "the function that built your own network for training", metavar="MODULE:FUNCTION")
        shares = "the class shares to assume: equal, the sources', or the estimate of the target's"
        parser.flag("prior", f"{shares} (default: equal, but sources under fedrf-once)", choices=PRIORS)
        reading_flags = "label", "ignore", "unlabelled", "missing", "decimal", "header", "encoding", "format"
        parser.settings("reading the data", ReadOptions, reading_flags)
        parser.settings("computing", Config, ("device",))

    sketch = command("sketch", "reduce a data set to a small file that can be compared with others")
    sketch.add_argument("input", type=Path, metavar="INPUT", help=_INPUT)
    sketch.flag("out", "the file to write (required)", type=Path, metavar="FILE")
    sketch.flag("overwrite", "replace FILE", action="store_true")
    sketch.flag("like", "take frequencies, columns and scaling from this sketch", type=Path, metavar="FILE")
    sketch.flag("epsilon", "make the sketch (ε, δ)-differentially private; needs --delta", type=float, metavar="X")
    sketch.flag("delta", "δ, well below one over the number of rows", type=float, metavar="X")
    sketch.public_settings("columns", "white")

    mmd = command("mmd", "measure the distance between two data sets, with a p-value, or two sketches")
    mmd.add_argument("a", type=Path, metavar="A", help=f"a sketch, or {_INPUT}")
    mmd.add_argument("b", type=Path, metavar="B", help="another")
    mmd.flag("json", "print JSON", action="store_true")
    mmd.flag("permutations", f"for the p-value, at most {MAX_PERMUTATIONS:,} (default: 999)", type=int, metavar="N")

    for parser in (sketch, mmd):
        group = parser.add_argument_group("the kernel")
        parser.flag(
            "bandwidth", "σ of the Gaussian kernel (default: the median distance)", group, type=float, metavar="X"
        )
        scaling = "standardise each column (default: standard, but none with --bandwidth)"
        parser.flag("scaling", scaling, group, choices=("standard", "none"))
        parser.flag("num-frequencies", "N: a sketch holds 2N numbers (default: 1024)", group, type=int, metavar="N")
        sampling = "of the frequencies; orthogonal ones are faster on wide rows (default: independent)"
        parser.flag("sampling", sampling, group, choices=("independent", "orthogonal"))
        parser.flag("seed", "of the frequencies (default: 0)", group, type=int, metavar="N")
        parser.settings("reading the data", ReadOptions)

    command("info", "say which back end runs here, and why")
    return root, commands


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    root, commands = _build()
    if not (sys.argv[1:] if argv is None else argv):
        root.print_help()
        root.exit(2)
    arguments = root.parse_args(argv)
    parser = commands[arguments.command]
    for name in vars(arguments).keys() & {"ignore", "categorical", "clients", "classes", "unlabelled", "columns"}:
        # "a,b" is two columns, and "Weight, kg" is one.
        setattr(arguments, name, [part for each in getattr(arguments, name) for part in re.split(r",(?=\S)", each)])
    if getattr(arguments, "config", None):
        arguments = argparse.Namespace(**_read_toml(arguments.config, parser) | vars(arguments))
    if getattr(arguments, "no_header", False):
        arguments.header = "no"
    if not 1 <= getattr(arguments, "permutations", 1) <= MAX_PERMUTATIONS:
        raise InputError(f"--permutations must be from 1 to {MAX_PERMUTATIONS:,}, not {arguments.permutations:,}.")
    required = _REQUIRED.get(arguments.command, ())
    if absent := [f"--{name}" for name in required if name not in arguments]:
        parser.error(f"{arguments.command} needs {' and '.join(absent)}")
    if arguments.command == "train":
        if getattr(arguments, "resume", False) and getattr(arguments, "overwrite", False):
            parser.error("pass either --resume or --overwrite")
        if not getattr(arguments, "checkpoint_seconds", 0) >= 0:
            parser.error("--checkpoint-seconds must be 0 or more")
        Config(**given(arguments, Config))
    ReadOptions(**given(arguments, ReadOptions))
    return arguments


def given(arguments: argparse.Namespace, kind: type) -> dict[str, Any]:
    """The fields of a dataclass that the user set."""
    return {setting.name: getattr(arguments, setting.name) for setting in fields(kind) if setting.name in arguments}


def _read_toml(path: Path, parser: _Parser) -> dict[str, Any]:
    """The file's settings, each checked as its flag would be. Keys take - or _, and paths start at the file."""
    with reading(path, "TOML"):
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    settings: dict[str, Any] = {}
    for key, value in content.items():
        flag = parser.flags.get(key.replace("_", "-"))
        if flag is None:
            near = difflib.get_close_matches(key.replace("_", "-").lower(), parser.flags, 1)
            hint = f"Did you mean {near[0]}?" if near else f"Keys are the flags of {parser.prog}, outside any [table]."
            raise InputError(f"{path}: {quote(key)} is not a setting. {hint}")
        if flag.nargs == 2:
            if type(value) is not list or [type(each) in (int, float) for each in value] != [True, True]:
                raise InputError(f"{path}: {key} must be a list of two numbers, not {value!r}.")
            settings[flag.dest] = value
            continue
        if flag.nargs == "+":
            value = [
                str(name) if type(name) in (int, float) else name
                for name in (value if type(value) is list else [value])
            ]
        elif flag.type in (None, str) and flag.nargs != 0 and type(value) is int:
            value = str(value)  # A client or a column may be named by a number.
        kinds = _TOML_TYPES.get(flag.type if flag.nargs is None else flag.nargs, (str,))
        chosen = value if type(value) is list else [value]
        if type(value) not in kinds or (flag.choices and any(each not in flag.choices for each in chosen)):
            wanted = "text in quotes" if kinds[-1] is str else TYPE_NAMES[kinds[-1]]
            raise InputError(f"{path}: {key} must be {' or '.join(flag.choices or [wanted])}, not {value!r}.")
        if flag.dest in settings:
            raise InputError(f"{path} sets {key} twice.")
        settings[flag.dest] = path.parent / Path(value).expanduser() if flag.type is Path else value
    return settings
