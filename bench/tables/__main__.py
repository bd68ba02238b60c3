"""Run what the results file lacks, then rebuild the tables and plots."""

import argparse
import logging
from itertools import groupby
from pathlib import Path

from bench.tables import checks, report, sites, steps
from bench.tables.data import FOLDERS, IMAGES, client_names
from bench.tables.federation import WarmUps
from bench.tables.images import run_on_images
from bench.tables.plan import PARTS, planned_runs
from bench.tables.runs import append_row, perform, unfinished

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
OTHER_PARTS = "tables", "steps", "images", "rehearsals", "labels"
MARKER = "<!-- python -m bench.tables -->\n"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tables", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="laid out as docs/accuracy.md says; omit it to only redraw")
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, *OTHER_PARTS], default=[*PARTS, *OTHER_PARTS])
    parser.add_argument("--results", type=Path, default=RESULTS, help="name a new folder to rerun, or for other data")
    options = parser.parse_args(arguments)
    results, on_tables = options.results / "tables_runs.csv", options.results / "tables_sites.csv"
    by_step = options.results / "tables_steps.csv"
    checked = options.results / "tables_checks.csv"

    if options.data is not None:
        if not any(client_names(options.data, data) for data in FOLDERS):
            parser.error(f"{options.data} has no .npz or Parquet files in any of {', '.join(FOLDERS.values())}.")
        runs = unfinished(planned_runs(options.data, [part for part in options.parts if part in PARTS]), results)
        for _, sharing in groupby(runs, lambda run: (run.data, run.target, run.seed)):
            saved: WarmUps = {}
            for run in sharing:
                append_row(run._asdict() | (outcome := perform(run, options.data, saved)), results)
                print(*run, outcome["accuracy"], flush=True)
        for each in unfinished(sites.planned_runs(options.data), on_tables) if "tables" in options.parts else ():
            append_row(each._asdict() | (outcome := sites.perform(each, options.data)), on_tables)
            print(*each, outcome["score"], flush=True)
        if "steps" in options.parts:
            steps.run_steps(options.data, by_step)
        for kind in sorted({"rehearsals", "labels"} & set(options.parts)):
            checks.run_checks(checks.planned_checks(options.data, kind), options.data, checked)
        if "images" in options.parts and (options.data / IMAGES).is_dir():
            run_on_images(options.data, options.results / "tables_images.csv")
    if not results.exists():
        parser.error(f"There is no {results} to draw yet.")

    finished = report.read_runs(results)
    others = [part.table(path) for part, path in [(sites, on_tables), (steps, by_step)] if path.exists()]
    if checked.exists():
        others.append(checks.tables(checked, finished))
    print(tables := report.tables(finished) + "".join(others))
    plots = options.results
    if options.results == RESULTS:  # The docs show the project's own results and no others.
        plots, page = DOCS / "img", DOCS / "accuracy.md"
        head, _, tail = page.read_text(encoding="utf-8").split(MARKER)
        page.write_text(MARKER.join([head, f"\n{tables}\n", tail]), encoding="utf-8")
    report.plot_bytes(finished, plots / "tables_bytes.png")
    if (finished.data == "surf").any():
        report.plot_sweep(finished, "num_frequencies", plots / "tables_frequencies.png")
        report.plot_sweep(finished, "message_loss", plots / "tables_lost.png")


if __name__ == "__main__":
    logging.getLogger("fedrf").setLevel(logging.ERROR)  # Warnings for a user without labels; here the score tells.
    main()
