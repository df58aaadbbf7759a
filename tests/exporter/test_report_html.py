import copy
import re
from html.parser import HTMLParser

import pytest

import llmc
from llmc.exporter.report.charts import Axis
from llmc.exporter.report.page import render_report
from tests.support.models import tiny_model

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self._text = [], []
        self.feed(source)
        self.text = " ".join(" ".join(self._text).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self._text.append(data)

    def line_height(self, kind):
        [path] = [attrs["d"] for _, attrs in self.tags if attrs.get("class") == f"mark {kind}"]
        return float(re.search(r" ([\d.]+)H", path)[1])


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    options = {"shapes": "16t64c,1t64c", "chunks": 2, "calibration_tokens": 256, "overrides": {"layers.1.*": 8}}
    return llmc.export(tiny_model(folder / "model"), output=folder / "out", **options)


@pytest.fixture
def report(bundle):
    return copy.deepcopy(bundle.report)


def test_the_bundle_holds_the_page_of_its_report(bundle, report):
    source = (bundle.path / "report.html").read_text("utf-8")
    assert source == render_report(report)
    assert "report.html" not in bundle.manifest.files
    text = Page(source).text
    assert f"KL {report['verification']['targets']['onnx']['kl']:.4f}" in text
    assert f"Layer 1: {round(100 * report['layers'][1]['error'], 2)} %" in text
    assert f"Layer 0: {report['layers'][0]['bits']} bits" in text
    assert all(stage["name"] in text for stage in report["stages"] + report["targets"][0]["stages"])


def test_names_stay_text_and_nothing_is_fetched(report):
    report["model"] = report["stages"][0]["name"] = report["targets"][0]["computes"] = MARKUP
    report["layers"][0]["formats"] = {MARKUP: MARKUP}
    report["verification"]["changed_by"] = [MARKUP]
    report["verification"]["targets"]["onnx"]["note"] = MARKUP
    page = Page(render_report(report))
    assert page.text.count(MARKUP) == 8
    assert not [tag for tag, attrs in page.tags if tag in ("script", "link", "img") or attrs.keys() & {"src", "href"}]


def test_the_budget_is_drawn_to_scale(report):
    report |= {"peak_memory": 2**29, "predicted_peak_memory": 2**29, "max_memory": 2**30}
    page = Page(render_report(report))
    bottom = next(float(attrs["d"].split()[1].split("H")[0]) for _, attrs in page.tags if attrs.get("class") == "area")
    assert bottom - page.line_height("budget") == pytest.approx(2 * (bottom - page.line_height("predicted")), abs=0.3)


def test_what_was_not_run_is_not_called_verified(report):
    report["verification"]["targets"]["onnx"] = {"ran": False, "note": "It was only compiled."}
    text = Page(render_report(report)).text
    assert "Written, but not run. It was only compiled." in text
    assert "Lowering passed" not in text
    report["verification"] = None
    text = Page(render_report(report)).text
    assert "never run" in text
    assert "passed" not in text


def test_a_long_export_of_30_layers_stays_small(report):
    report["layers"] = [{**report["layers"][0], "layer": layer} for layer in range(30)]
    report["targets"][0]["stages"] *= 11
    report |= {"seconds": 7200, "memory": [[12.01 * n, 2**28 + n % 97 * 2**21] for n in range(600)]}
    assert len(render_report(report).encode()) < 40_000


@pytest.mark.parametrize("limit", [0, 0.003, 1, 7.3, 2252.8])
def test_axes_have_a_few_round_ticks(limit):
    ticks = Axis(limit, 0, 100).ticks(6)
    assert 1 <= len(ticks) <= 7
    assert all(0 <= place <= 100 and len(label) <= 6 for place, label in ticks)
