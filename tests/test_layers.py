"""Imports point one way, and the architecture page names every layer."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = (
    *(
        "cli",
        "evaluation",
        "jobs",
        "classifier",
        "encoders",
        "prompts",
        "output",
        "labels",
        "images",
    ),
    *("ops", "runtime", "limits", "choices", "errors"),
)


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_each_layer_imports_only_those_below_it():
    upward = []
    for rank, layer in enumerate(LAYERS):
        above = tuple(f"prefer_fast.{name}" for name in LAYERS[:rank])
        for path in [
            *ROOT.glob(f"prefer_fast/{layer}/**/*.py"),
            *ROOT.glob(f"prefer_fast/{layer}.py"),
        ]:
            upward += [(path.name, name) for name in imported_by(path) if name.startswith(above)]
    assert upward == []


def test_the_kernels_know_nothing_of_the_package():
    names = {name for path in ROOT.glob("kernels/**/*.py") for name in imported_by(path)}
    assert "triton" in names
    assert not any(name.startswith("prefer_fast") for name in names)


def test_the_architecture_page_lists_the_layers_in_that_order():
    present = {path.stem for path in (ROOT / "prefer_fast").glob("[a-z]*")} - {"py"}
    assert present == set(LAYERS)
    page = (ROOT / "docs/architecture.md").read_text().replace("/`", "`")
    assert sorted(LAYERS, key=lambda layer: page.index(f"`{layer}`")) == list(LAYERS)
