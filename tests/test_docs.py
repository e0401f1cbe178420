"""The examples in the README and the docs run as written."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import normc as nc
from normc.cli import main
from support import normal

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_and_links(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", normal(4, 768))
    np.savez("boxes.npz", x_lo=normal(2, 8), x_hi=normal(2, 8) + 0.1)
    graph = nc.trace(nc.layer_norm, nc.f32["N", 8], normal(8))
    Path("model.onnx").write_bytes(nc.onnx.export(graph).SerializeToString())
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(code, namespace)
        elif code.startswith("normc 1"):
            nc.parse(code)
        elif language == "sh":
            for command in re.findall(r"^normc (.*)", code, re.MULTILINE):
                assert main(shlex.split(command, comments=True)) == 0, command
    for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
        assert (page.parent / link).exists()
