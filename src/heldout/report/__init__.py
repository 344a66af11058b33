"""An assessment for people: in a terminal, a notebook, one HTML file or a spreadsheet."""

from heldout.report.page import notebook_html, write_report

__all__ = ["notebook_html", "write_report"]
