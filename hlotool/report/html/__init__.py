"""An estimate as one HTML file that needs no network."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from hlotool.costmodel.estimate import Estimate
from hlotool.report.html.data import page_data
from hlotool.report.text import printable
from hlotool.tools.findings import Finding

_LIBRARIES = ("d3", "dagre")
# They share one scope, in this order.
_SCRIPTS = (
    *("data", "units", "dom", "table", "summary", "findings", "timeview", "timeline", "memory"),
    *("breakdowns", "roofline", "ops", "graph", "inspector", "main"),
)


def estimate_html(estimate: Estimate, findings: Sequence[Finding]) -> str:
    style = _asset("page.css")
    libraries = "\n".join(map(_library, _LIBRARIES))
    script = "\n".join(['"use strict";', *(_asset(f"scripts/{name}.js") for name in _SCRIPTS)])
    # Only these very scripts may run, and nothing may be fetched, whatever a dump holds.
    policy = (
        f"default-src 'none'; script-src {_digest(libraries)} {_digest(script)}; "
        f"style-src {_digest(style)}; img-src data:; base-uri 'none'; form-action 'none'"
    )
    data = json.dumps(page_data(estimate, findings), separators=(",", ":"), allow_nan=False)
    return Template(_asset("page.html")).substitute(
        policy=policy,
        title=html.escape(printable(f"{estimate.module.name[:80]} on {estimate.machine}")),
        style=style,
        data=data.replace("<", "\\u003c").replace(">", "\\u003e"),
        libraries=libraries,
        script=script,
    )


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _library(name: str) -> str:
    """With its licence, which must go wherever the page does, and with no pointer to a source map."""
    code = re.sub(r"(?m)^//# sourceMappingURL=.*$", "", _asset(f"vendor/{name}.min.js"))
    return f"/* {name}\n{_asset(f'vendor/{name}.LICENSE')}*/\n{code}"


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
