import re
import runpy
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A working folder with the files that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    shutil.copy(files("skimage") / "data/chelsea.png", "photos/cat.png")
    shutil.copy(files("skimage") / "data/horse.png", "photos/horse.png")
    Path("labels.txt").write_text("cat\ndog\nhorse\n")


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("classify_folder.py", r"astronaut \(.*cat \(.*cup of coffee \(.*horse \(.*rocket \("),
        ("classify_folder.py photos dog cat horse", r"cat.png +cat .*horse.png +horse "),
        ("own_embeddings.py", r"sparse weights; best classes: \[3, 141, 592\]"),
        ("large_vocabulary.py labels.txt photos", r"^\['cat'.*\n\['horse'"),
    ],
)
def test_examples_give_the_right_answers(photos, monkeypatch, capsys, command, printed):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(ROOT / "examples" / sys.argv[0])
    assert re.search(printed, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python-api.md"])
def test_the_manuals_python_runs(photos, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert [labels[0] for labels in names["prediction"].labels] == ["cat", "horse"]


def test_the_manuals_commands_run(photos, run):
    Path("more.txt").write_text("zebra\n")
    pages = (ROOT / "README.md").read_text() + (ROOT / "docs/command-line.md").read_text()
    commands = dict.fromkeys(re.findall(r"^prefer-fast (.*?)(?: +#.*)?$", pages, re.MULTILINE))
    assert len(commands) >= 6
    for command in commands:
        assert run(*command.split()).status == 0, command
