"""The architecture that docs/extending.md shows."""

import re
from pathlib import Path

from strata.models import qwen2, registry

PAGE = Path(__file__).parents[2] / "docs/extending.md"


def test_the_example_is_the_real_file_and_its_entry():
    source, entry, *_ = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert Path(qwen2.__file__).read_text().endswith(f'"""\n\n{source}')
    assert entry in Path(registry.__file__).read_text()
