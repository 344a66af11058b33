"""The report as one HTML file, and its first screen for a notebook."""

import base64
import io
import os
import warnings
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from heldout import views
from heldout.checks.levels import Bins
from heldout.display import colours, printable
from heldout.errors import DataError
from heldout.files import FilePath, Output
from heldout.report import headline
from heldout.report.blocks import Block, Picture, Section
from heldout.report.judgements import read_judgements

if TYPE_CHECKING:
    from heldout.stages import Assessment
    from heldout.stages.exploration import Exploration

_REPORT = Output.beginning("a report", rb'\s*<!DOCTYPE html>.*?<body class="heldout">')
_LEAST_PIXELS = 96
"""To the inch, so that a small figure does not shrink on a narrow screen that has room for it."""


@jinja2.pass_context
def _image(context: Any, picture: Picture) -> dict[str, str]:
    """An SVG in an img element, where it can neither run a script nor fetch anything."""
    import matplotlib as mpl
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    from heldout import plots
    from heldout.plots.style import RC, WIDTH

    buffer = io.BytesIO()
    with mpl.rc_context(RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        source = picture.of or context["result"]
        figure = getattr(plots, picture.function)(source, **picture.arguments)
        # Left to savefig, the layout would cost a whole drawing more.
        FigureCanvasSVG(figure)
        figure.get_layout_engine().execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(buffer, format="svg", dpi=160, metadata={"Date": None, "Creator": None})
    inches = figure.get_figwidth()
    return {
        "source": "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode(),
        "width": f"max({100 * inches / WIDTH:.0f}%, {_LEAST_PIXELS * inches:.0f}px)",
    }


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("heldout.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"kind": lambda block: type(block).__name__, "image": _image}
    environment.filters["plain"] = printable
    return environment


def _render(template: str, result: "Assessment | Exploration", **values: Any) -> str:
    shown = {printable(name): colour for name, colour in colours(result).items()}
    return _templates().get_template(template).render(result=result, colours=shown, **values)


def check_target(path: str | os.PathLike[str]) -> None:
    """Refuse a path that is not named as a report, or that holds anything but an earlier one."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise DataError(
            f"A report is an HTML file, and {path} is not named as one.\n"
            "End the name with .html. For a PDF, print the report from a browser."
        )
    _REPORT.check(path)


def write_report(
    assessment: "Assessment",
    path: str | os.PathLike[str] = "report.html",
    *,
    title: str | None = None,
    judgements: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    bins: Bins = 8,
) -> Path:
    """Write one self-contained HTML file, which opens offline and prints on A4.

    Args:
        title: By default, made from the outcome's name.
        judgements: Your words for the ICH M15 assessment table and on each mechanism's
            plausibility: a dict, or a TOML file of one.
        bins: Of the visual predictive check: their number, or their edges.
    """
    from heldout.report.contents import sections

    check_target(path)
    words = read_judgements(judgements, colours(assessment))
    title = title or headline.title(assessment)
    return write_page(views.leading(assessment), path, title, sections(assessment, words, bins))


def write_page(
    result: "Assessment | Exploration", path: FilePath, title: str, sections: list[Section]
) -> Path:
    """Write these sections as a page whose figures are of ``result``, and return its path."""
    html = _render("report.html.j2", result, title=title, sections=sections)
    return _REPORT.write(path, html.encode())


def fragment(result: "Assessment | Exploration", blocks: list[Block]) -> str:
    """The blocks as HTML for a notebook, without figures."""
    return _render("notebook.html.j2", result, blocks=blocks)


def notebook_html(assessment: "Assessment") -> str:
    """The claim, status and ranking, without figures."""
    return fragment(assessment, headline.blocks(assessment))
