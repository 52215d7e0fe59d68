"""Reports as files: JSON, JUnit and one self-contained page."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from xml.etree import ElementTree

import jinja2

from opdock import dtypes, ops
from opdock_conformance import destinations
from opdock_conformance.judge import NOT_FINITE, WRONG
from opdock_conformance.reports.document import Document

_NOT_TEXT = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
"""What XML cannot hold, though a driver's message may."""


def write_all(outputs: Mapping[Path, Callable[[Document], str]], document: Document) -> bool:
    """Write each report that can be written, name the others, and say whether there were none."""
    written = True
    for path, render in outputs.items():
        try:
            text = _NOT_TEXT.sub("\N{REPLACEMENT CHARACTER}", render(document))
            destinations.write(path, text.encode())
        except OSError as error:
            print(f"opdock: cannot write {path}: {error.strerror}", file=sys.stderr)
            written = False
    return written


def as_json(document: Document) -> str:
    return json.dumps(document, indent=1) + "\n"


def as_junit(document: Document) -> str:
    root = ElementTree.Element("testsuites", name="opdock conform")
    for run in document["devices"]:
        name, counts = run["device"]["name"], run["counts"]
        totals = {
            "tests": len(run["subjects"]),
            "failures": counts["failed"],
            "errors": counts["not run"],
            "skipped": counts["waived"] + counts["skipped"],
            "time": run["seconds"],
        }
        suite = _child(root, "testsuite", name=name, timestamp=document["date"], **totals)
        properties = _child(suite, "properties")
        facts = {key: document[key] for key in ("format", "version", "profile", "seed")}
        facts |= document["versions"] | {"driver": run["device"]["driver"]}
        for key, value in facts.items():
            _child(properties, "property", name=key, value=value)
        for subject in run["subjects"]:
            names = {"classname": f"{name}.{subject['layer']}", "name": subject["name"]}
            case = _child(suite, "testcase", **names, time=subject["seconds"])
            if failure := subject.get("failure"):
                tag = {"failed": "failure", "waived": "skipped"}.get(subject["status"], "error")
                message = failure["text"].partition("\n")[0]
                waived = f"waived: {subject['waiver']}" if subject["waiver"] else message
                _child(case, tag, message=waived).text = failure["text"]
            elif subject["status"] == "skipped":
                _child(case, "skipped", message="optional, and not run on this device")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _child(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    return ElementTree.SubElement(parent, tag, {key: str(x) for key, x in attributes.items()})


def as_html(document: Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    cells = {
        (cell["op"], cell["type"], at): cell
        for at, run in enumerate(document["devices"])
        for cell in run["ops"]
    }
    return environment.get_template("page.html").render(
        document,
        cells=cells,
        ops=[op.name for op in ops.ALL if any(op.name == key[0] for key in cells)]
        + sorted({name for name, *_ in cells if "." in name}),
        types=[x.name for x in dtypes.ALL if any(x.name == key[1] for key in cells)],
        marks={"wrong": WRONG, "not-finite": NOT_FINITE},
        outline=_outline,
    )


def _outline(rows: list[str], mark: str) -> str:
    """An SVG path over each run of `mark` in a picture."""
    runs = ((y, run) for y, row in enumerate(rows) for run in re.finditer(f"[{mark}]+", row))
    return "".join(f"M{run.start()} {y}H{run.end()}v1H{run.start()}z" for y, run in runs)
