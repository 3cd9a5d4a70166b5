"""A page as one HTML file that needs no network."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from hlotool.report.text import printable

_COMMON = ("units", "dom", "store", "table", "axes", "shell", "panel")


def document(title: str, data: object, scripts: Sequence[str], libraries: Sequence[str] = ("d3",)) -> str:
    """The scripts share one scope, in their order, and each adds its view to the shell."""
    style = _asset("page.css")
    vendored = "\n".join(map(_library, libraries))
    own = (_asset(f"scripts/{name}.js") for name in (*_COMMON, *scripts))
    script = "\n".join(['"use strict";', *own, "startPage();"])
    # Only these very scripts may run, and nothing may be fetched, whatever a dump holds.
    policy = (
        f"default-src 'none'; script-src {_digest(vendored)} {_digest(script)}; "
        f"style-src {_digest(style)}; img-src data:; base-uri 'none'; form-action 'none'"
    )
    text = json.dumps(_printable(data), separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        policy=policy,
        title=html.escape(printable(title)),
        style=style,
        data=text.replace("<", "\\u003c").replace(">", "\\u003e"),
        libraries=vendored,
        script=script,
    )


def _printable(data: object) -> object:
    if isinstance(data, str):
        return printable(data)
    if isinstance(data, list | tuple):
        return [each if isinstance(each, int | float) else _printable(each) for each in data]
    if isinstance(data, dict):
        return {_printable(key): _printable(value) for key, value in data.items()}
    return data


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _library(name: str) -> str:
    """With its licence, which must go wherever the page does, and with no pointer to a source map."""
    code = re.sub(r"(?m)^//# sourceMappingURL=.*$", "", _asset(f"vendor/{name}.min.js"))
    return f"/* {name}\n{_asset(f'vendor/{name}.LICENSE')}*/\n{code}"


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
