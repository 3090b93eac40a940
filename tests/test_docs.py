import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
IMPORTS = "import jax, jax.numpy as jnp, numpy as np, jaxpomdp as jp"


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/models.md",
        "docs/solving.md",
        "docs/policies.md",
        "docs/large-models.md",
        "docs/experiments.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join([IMPORTS, *blocks]), {})
