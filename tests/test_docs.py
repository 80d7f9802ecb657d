"""The manual's examples run."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(code, id=f"{page.name} {index}")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_prints(code, capsys):
    exec(code, {})
    assert capsys.readouterr().out.strip()
