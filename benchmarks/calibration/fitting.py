"""Prints errors, and writes constants into the chips' files."""

import json
import re
import statistics

from hlotool.machine.chip import CHIP_FOLDER


def errors(predicted, measured):
    return [abs(p / m - 1) for p, m in zip(predicted, measured, strict=True)]


def median_and_worst(predicted, measured):
    found = errors(predicted, measured)
    return f"{statistics.median(found):.1%} | {max(found):.1%}"


def table(headings, rows):
    lines = [" | ".join(headings), " | ".join(["---"] * len(headings)), *rows]
    return "\n".join(f"| {line} |" for line in lines)


def write_constant(file_stem, name, value, source):
    path = CHIP_FOLDER / f"{file_stem}.toml"
    line = f"{name} = {{ value = {value:g}, source = {json.dumps(source)} }}"
    text, found = re.subn(rf"^{name} = .*$", lambda _: line, path.read_text(), flags=re.MULTILINE)
    path.write_text(text if found else f"{text}{line}\n")
