import re
import shutil
import subprocess

import numpy as np
import pytest
from support.report_page import Page, read
from support.report_studies import LABELS, RIVALS, decay, decay_study, decay_table

import heldout as ho
from heldout.report import contents, verification
from heldout.report.blocks import Table
from heldout.report.terms import COLUMNS


def test_the_first_screen_has_the_claim_status_ranking_and_criteria(plain, report_of):
    first = read(report_of(plain)).words["result"]
    summary = plain.summary.set_index("mechanism")
    assert plain.claims["text"][0] in first
    assert "unrecorded" in first
    assert "Acceptance criteria met" in first
    assert "Is elimination slow?" in first
    for name, row in summary.iterrows():
        assert f"{row['rank']:.0f} {name} {row['log_score']:.1f}".replace("-", "−") in first
    gap = plain.comparison.query("metric == 'log_score' and mechanism == 'slow'").iloc[0]
    shown = f"{gap['difference']:.1f} ({gap.cautious_lower:.1f} to {gap.cautious_upper:.1f})"
    assert shown.replace("-", "−") in first


def test_the_report_needs_nothing_outside_its_file(plain, report_of):
    page = read(report_of(plain))
    links = {a[1:].removesuffix("-contents") for a in page.addresses if a[0] == "#"}
    assert {address.split(",")[0] for address in page.addresses if address[0] != "#"} == {
        "data:image/svg+xml;base64"
    }
    assert links == set(page.words) - {""}
    assert not page.tags & {"script", "link", "iframe", "object"}
    assert all(len(words) > 40 for words in page.words.values())


def test_a_saved_result_gives_the_same_report(plain, report_of):
    plain.save("result.nc")
    assert ho.load("result.nc").report("again.html").read_bytes() == report_of(plain).read_bytes()


@pytest.mark.parametrize("name", ["plain", "cohort", "troubled"])
def test_every_figure_in_a_table_is_defined(name, request):
    sections = contents.sections(request.getfixturevalue(name), {})
    tables = [b for section in sections for b in section.blocks if isinstance(b, Table)]
    keys = {key for table in tables for key in table.keys}
    assert keys <= set(COLUMNS)
    defined = dict(verification.definitions(tables)[-1].pairs)
    plain_words = {"interval", "median", "value"}
    for key in keys - plain_words:
        if COLUMNS[key].kind not in ("label", "count"):
            assert "Unit: " in defined[COLUMNS[key].heading]


def test_labels_stay_text_in_the_page_and_the_notebook(awkward, no_figures):
    for html in (awkward.report().read_text(encoding="utf-8"), awkward._repr_html_()):
        page = Page(html)
        assert "script" not in page.tags
        assert "\x1b" not in html
        words = " ".join(page.words.values())
        assert all(label in words for label in LABELS if "\x1b" not in label)


def test_scores_that_are_not_numbers_are_shown_as_what_they_are(awkward, troubled, no_figures):
    assert "−∞" in read(awkward.report()).words["result"]
    words = read(troubled.report()).words
    for phrase in ("unresolved", "did not converge", "a cruder assay", "2 separate modes"):
        assert phrase in words["result"]
    assert "which were not weighed" in words["result"]
    assert "at 8 unscored" in words["result"]
    assert "R-hat above 1.01 for gain" in words["diagnostics"]
    assert "far 2 12.5 3" in words["diagnostics"]
    assert "NONMEM Forecast elsewhere" in words["compared"]


def test_parameters_that_only_the_holdout_has_are_named(plain, monkeypatch):
    monkeypatch.setitem(plain.parts["slow", "high"].attrs, "prior_only", "scale_b\nsigma_b")
    assert "only the holdout has them: scale_b, sigma_b" in " ".join(repr(plain).split())


def test_a_cohort_is_told_what_its_split_and_its_accuracy_mean(cohort, report_of):
    page = read(report_of(cohort))
    prevalence = f"{cohort.points['observed'].mean():.1%}"
    for section in ("result", "errors"):
        assert "0.4 or more" in page.words[section]
        assert prevalence in page.words[section]
    assert "speaks only for units like these" in page.words["result"]
    assert "ancestry" not in " ".join(page.words.values())
    assert "Standardised difference" in page.words["challenge"]
    assert "observed frequency" in page.figure_words()
    assert not re.search(r"(?<!not )validation", page.words["fit"])


def test_a_changed_plan_is_marked_at_the_top(no_figures):
    study = decay_study()
    first = ho.assess(study, {"slow": decay(0.2)}, draws=100)
    second = ho.assess(study, RIVALS, draws=100)
    assert "Independent test" in read(first.report()).words["result"][:200]
    page = read(second.report())
    assert "Development result" in page.words["result"][:200]
    assert "Earlier looks" in page.words["provenance"]
    assert "[development]" in repr(second).splitlines()[0]


def test_judgements_are_the_users_own(plain, no_figures, tmp_path):
    blank = read(plain.report()).words["judgement"]
    assert "☒" not in blank
    assert "aafe < 1.5" in blank
    (tmp_path / "words.toml").write_text(
        'outcome = "Fit for <b>dose</b> choice at 5 µg."\n'
        '[risk]\nrating = "High"\ntext = "The only evidence."\n'
        '[plausibility]\nslow = "Unlikely."\n',
        encoding="utf-8-sig",
    )
    page = read(plain.report(judgements="words.toml", title="Mine"))
    filled = page.words["judgement"]
    assert "☐ low ☐ medium ☒ high The only evidence." in filled
    assert "Fit for <b>dose</b> choice at 5 µg." in filled
    assert "slow Unlikely. right For the team" in filled
    assert "b" not in page.tags


@pytest.mark.parametrize(
    ("judgements", "message"),
    [
        ({"riks": "low"}, "did you mean 'risk'"),
        ({"risk": {"rating": "severe"}}, "low, medium or high"),
        ({"plausibility": {"fast": "No."}}, "'fast'"),
        ({"outcome": 3}, "as text"),
        (["low"], "must be a dict"),
        ("absent.toml", "Could not read"),
    ],
)
def test_judgements_are_never_dropped_silently(plain, judgements, message):
    with pytest.raises(ho.DataError, match=message):
        plain.report(judgements=judgements)


def test_a_report_replaces_only_a_page(plain, no_figures, tmp_path):
    (tmp_path / "study.py").write_text("mine")
    with pytest.raises(ho.DataError, match=r"\.html"):
        plain.report("study.py")
    with pytest.raises(ho.HeldoutError, match="Cannot write"):
        plain.report("study.py/report.html")
    assert (tmp_path / "study.py").read_text() == "mine"


@pytest.mark.slow
def test_labels_stay_text_in_figures(awkward, report_of):
    words = read(report_of(awkward)).figure_words()
    assert {*LABELS[:4], LABELS[6], "CL/F (µg/mL)", r"[red]a|b\x1b[2J"} <= words


@pytest.mark.slow
def test_a_large_study_makes_a_small_report():
    table = decay_table(1000, times=np.arange(1, 11.0))
    result = ho.assess(decay_study(table, context="dose"), RIVALS, store=None, draws=100)
    path = result.report()
    assert path.stat().st_size < 2_000_000
    assert "3,000 of 20,000 points" in read(path).figure_words()


# The page forbids scripts, so a frame round it does the measuring.
_FRAME = """<iframe src="{page}" width="{width}" height="900" style="border:0"></iframe>
<script>onload = () => {{
  const page = frames[0].document, all = [...page.querySelectorAll("{fitting}")];
  page.querySelectorAll("details").forEach(e => e.open = true);
  const wide = all.filter(e => e.scrollWidth > e.clientWidth + 1).length;
  const broken = [...page.images].filter(i => !i.naturalWidth).length;
  const fold = Math.ceil(page.querySelector("#result .answers").getBoundingClientRect().bottom);
  document.title = `measured ${{page.images.length}} ${{broken}} ${{wide}} ${{fold}}`;
}}</script>"""


def chromium(folder, *arguments):
    names = ("chromium", "chromium-browser", "google-chrome")
    browser = next(filter(None, map(shutil.which, names)), None)
    if browser is None:
        pytest.skip("no Chromium on PATH")
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files"]
    options += ["--disable-background-networking", f"--user-data-dir={folder / 'profile'}"]
    command = [browser, *options, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=True).stdout


@pytest.mark.slow
def test_folded_sections_are_printed(plain, report_of, tmp_path):
    html, pages = report_of(plain).read_text(encoding="utf-8"), []
    assert html.count('<details class="part">') > 8
    for version in (html, re.sub(r"<details([^>]*)>", r"<details\1 open>", html)):
        (tmp_path / "page.html").write_text(version, encoding="utf-8")
        chromium(tmp_path, f"--print-to-pdf={tmp_path}/page.pdf", (tmp_path / "page.html").as_uri())
        pages.append(len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())))
    assert pages[0] == pages[1] > 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "width"), [("plain", 1280), ("plain", 390), ("awkward", 794), ("troubled", 794)]
)
def test_in_chromium_all_figures_load_and_nothing_overflows(
    name, width, request, report_of, tmp_path
):
    page = report_of(request.getfixturevalue(name))
    frame = tmp_path / "frame.html"
    fitting = "html, dl, .form" + (", .table" if width > 600 else "")  # on a phone, tables scroll
    frame.write_text(_FRAME.format(page=page.as_uri(), width=width, fitting=fitting))
    dom = chromium(tmp_path, "--dump-dom", frame.as_uri())
    images, broken, wide, fold = map(int, re.search(r"measured ([\d ]+)<", dom)[1].split())
    assert images >= 10
    assert (broken, wide) == (0, 0)
    assert fold < 800 or width < 1000
