import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

from fedrf.report import figures
from tests.support import ODD_NAMES, QUICK, patients, succeed, write_clients


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_report_is_self_contained_and_keeps_names_as_text(odd_names):
    page = Page(odd_names / "report.html")
    assert not {"script", "link", "i"} & set(page.tags)
    assert {"<i>a", *ODD_NAMES.values()} <= set(page.texts)
    figures = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True) for link in page.links]
    assert len(figures) == 2
    assert ODD_NAMES["well"] in ElementTree.fromstring(figures[1]).itertext()


def test_the_report_shows_what_the_result_holds(trained):
    result, text = json.loads((trained / "result.json").read_text()), " ".join(Page(trained / "report.html").texts)
    for heading in ("Loss and MMD", "Distances between", "target's features", "Class mix", "Confusion", "Bytes sent"):
        assert heading in text
    (sick, missed), (false, well) = result["target_scores"]["confusion"]
    assert re.search(rf"sick\s+{sick}\s+{missed}\s+well\s+{false}\s+{well}", text)
    assert all(f"{distance:.4f}" in text for distance in result["distances"].values())
    assert f"AUROC {result['holdout']['auroc']:.3f}" in text


def test_the_report_of_an_unlabelled_target_leads_with_warnings_and_claims_no_score(tmp_path):
    frames = {"a": patients(), "c": patients().drop(columns="label").assign(ward="attic")}
    succeed("train", write_clients(tmp_path / "data", frames), "--target", "c", "--out", tmp_path / "run", *QUICK)
    text = " ".join(Page(tmp_path / "run/report.html").texts)
    assert text.index('unknown categories "attic"') < text.index("nothing here proves")
    assert "Confusion" not in text


def test_a_histogram_of_equal_float32_values_is_drawn():
    assert "<svg" in figures.predictions(np.ones(50, dtype=np.float32), "probability", None, ("x", "y"))
