import re
import shutil
from pathlib import Path

import pytest

from tests.helpers import write_image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_api_page_runs(tmp_path, phantoms_path, monkeypatch):
    shutil.copy(phantoms_path, tmp_path / "scans.npz")
    write_image(tmp_path / "scan.png", 0)
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"), re.S):
        exec(block, names)
    assert (tmp_path / "study" / "report.html").exists()
    assert 0 < (names["x_adv"] - names["x"]).abs().max() <= 2 / 255


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
