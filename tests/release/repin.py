"""Write ``files/changed.json``: where ``fedrf-plus`` gives other values than the release did, and the bytes that
``source-only`` sends. ``second/files/changed.json`` gets what ``fedrf-once`` makes of old wide summaries.

Run ``python -m tests.release.repin`` only after a deliberate change of those, and read the difference.
"""

import json
import shutil
import tempfile
from pathlib import Path

from tests.release import cases, test_messages, test_release
from tests.release.cases import FILES, name_of
from tests.release.second import cases as second_cases
from tests.release.second import test_release as second


def differences(found, old, path=()):
    if isinstance(old, dict) and isinstance(found, dict):
        return [each for key in old for each in differences(found[key], old[key], (*path, key))]
    if path[-1] in ("metrics", "losses"):
        return [each for place in range(len(old)) for each in differences(found[place], old[place], (*path, place))]
    return [] if found == test_release.close(old, test_release.TRAINED / 10) else [(path, found)]


def runs(scratch):
    for cut in (cut for cut in cases.CUTS if cut[0] == "fedrf-plus"):
        yield name_of(cut), test_release.resumed(Path(tempfile.mkdtemp(dir=scratch)), cut)
    for case in (case for case in cases.SEEDED if case[0] == "fedrf-plus"):
        yield name_of(case), (cases.values_of(cases.fit(*case), case[1]), test_release.EXPECTED["seeds"][name_of(case)])
    for case in (case for case in cases.SEEDED if case[0] == "source-only"):
        old = {"traffic": test_release.EXPECTED["seeds"][name_of(case)]["traffic"]}
        yield name_of(case), (cases.values_of(cases.fit(*case), case[1]), old)
    for start in (0, 5):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        if start:
            shutil.copy(FILES / "site.safetensors", folder)
        yield f"site c from {start}", test_messages.replies(folder, range(start, 8), "c")


def solved(scratch):
    clients = second_cases.write_clients("wide", scratch / "wide")
    for name in (f"wide-{privacy}" for privacy in second_cases.PRIVACY):
        summaries = [second.FILES / f"{name}-{source}.summary" for source in "ab"]
        yield name, second.adapted("wide", clients, summaries, scratch / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        changed = {name: differences(*pair) for name, pair in runs(scratch)}
        (second.FILES / "changed.json").write_text(json.dumps(dict(solved(Path(scratch)))) + "\n")
    (FILES / "changed.json").write_text(json.dumps(changed) + "\n")
