"""The project's own structure: what may import what."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("ir", "codegen", "src")
    for path in (ROOT / folder).rglob("*.py")
}


def imports_of(module):
    """Those inside functions count too."""
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("depth", [2, 3, None], ids=["folders", "subfolders", "modules"])
def test_no_import_circle(depth):
    def unit(module):
        return ".".join(module.split(".")[:depth])

    order = graphlib.TopologicalSorter()
    for module in MODULES:
        order.add(unit(module), *{unit(name) for name in imports_of(module)} - {unit(module)})
    order.prepare()  # raises CycleError


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("normc_ir", ()),
        ("normc_codegen.schedule", ("normc_codegen.machine",)),
        ("normc_codegen", ("jinja2", "llvmlite")),
    ],
)
def test_imports_run_one_way(package, allowed):
    known = (package, "normc_ir", "numpy", "attrs", *allowed)
    for module in MODULES:
        for name in imports_of(module) if module.startswith(package) else ():
            is_standard = name.partition(".")[0] in sys.stdlib_module_names
            assert is_standard or name.startswith(known), f"{module} imports {name}"


def test_the_core_imports_no_extra():
    script = """
import sys, numpy as np, normc as nc, normc.cli
print("llvmlite" in sys.modules)
nc.layers.RMSNorm(2)(np.ones(2)), nc.bounds.enclose(nc.trace(nc.rms_norm, nc.f32[2]), [1, 2])
print({"torch", "onnx", "dask", "ml_dtypes"} & sys.modules.keys())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\nset()\n"
