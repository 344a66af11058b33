"""Reading a written report."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    """A page's tags, addresses, and words by section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.addresses, self.words, self._section = set(), [], {"": ""}, ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]
        if tag == "section":
            self._section = dict(attrs)["id"]
            self.words[self._section] = ""

    def handle_data(self, data):
        self.words[self._section] = " ".join([self.words[self._section], *data.split()]).strip()

    def figure_words(self):
        images = [base64.b64decode(a.split(",")[1]) for a in self.addresses if a[0] != "#"]
        return {w.strip() for svg in images for w in ElementTree.fromstring(svg).itertext()}


def read(path):
    return Page(path.read_text(encoding="utf-8"))
