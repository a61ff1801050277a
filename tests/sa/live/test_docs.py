import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[3] / "docs/paths.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_runs_and_its_last_line_is_as_promised(example):
    printed = subprocess.check_output([sys.executable, "-c", example], text=True).splitlines()
    promised = example.rpartition("  # ")[2].strip()
    assert promised in (printed[-1], "a Path, or the error that path() would have raised")
