import re
import runpy
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.engine.conftest import tiny_clip

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def photos(tmp_path, monkeypatch):
    """A working folder with the files that the docs speak of."""
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    shutil.copy(files("skimage") / "data/chelsea.png", "photos/cat.png")
    shutil.copy(files("skimage") / "data/horse.png", "photos/horse.png")
    Path("labels.txt").write_text("cat\ndog\nhorse\n")
    Path("more.txt").write_text("zebra\n")
    Path("taxonomy.txt").write_text("Pets > cat\nFarm > horse\n")
    for name in ("cat", "horse"):
        Path("examples", name).mkdir(parents=True)
        shutil.copy(f"photos/{name}.png", f"examples/{name}")
    shutil.copytree("examples", "PACS/photo")
    shutil.make_archive("shards/0", "tar", "photos")
    table = {"image": [Path("photos/cat.png").read_bytes()], "id": [7]}
    pq.write_table(pa.table(table), "images.parquet")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def enough_to_adapt(photos):
    for number in range(14):
        shutil.copy("photos/cat.png", f"photos/more-{number}.png")


@pytest.fixture
def tiny_default(monkeypatch):
    """For samples that only have to run."""
    monkeypatch.setattr("prefer_fast.encoders.loading.load_model", lambda name: tiny_clip())


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("classify_folder.py", r"astronaut \(.*cat \(.*cup of coffee \(.*horse \(.*rocket \("),
        ("classify_folder.py photos dog cat horse", r"cat.png +cat .*horse.png +horse "),
        ("taxonomy.py", r"png +animal .* > cat .*kitchen .* > cup .*(png +none of these\s.*){2}"),
        ("own_embeddings.py", r"sparse weights; best classes: \[3, 141, 592\]"),
        ("large_vocabulary.py labels.txt photos", r"^\['cat'.*\n\['horse'"),
    ],
)
def test_examples_give_the_right_answers(photos, monkeypatch, capsys, command, printed):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(ROOT / "examples" / sys.argv[0])
    assert re.search(printed, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_every_pages_python_runs(enough_to_adapt, page, request):
    names, predicts = {}, page.name in ("README.md", "python-api.md")
    if not predicts:
        request.getfixturevalue("tiny_default")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), names)
    if predicts:
        assert [labels[0] for labels in names["prediction"].labels] == ["cat", "horse"]


def test_the_manuals_commands_run(enough_to_adapt, tiny_default, run):
    """But for those on the paper's data sets, which tests/evaluation covers."""
    pages = ("README.md", "docs/command-line.md", "docs/pipelines.md", "docs/taxonomies.md")
    text = "".join((ROOT / page).read_text() for page in pages)
    commands = dict.fromkeys(re.findall(r"^prefer-fast (?!.*PACS)(.*?)(?: +#.*)?$", text, re.M))
    assert len(commands) >= 18
    for command in commands:
        assert (result := run(*command.split())).status == 0, (command, result.err)
