import random

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf

from seglab.core.formatting import override_value

PIECES = ["\\", '"', "'", "${", "}", " ", ",", "a", "é", "1", "0", "_", "=", "[", "null", "\n"]


@pytest.mark.parametrize("seed", range(3))
def test_hydra_reads_any_formatted_text_back_unchanged(seed):
    rng, parser = random.Random(seed), OverridesParser.create()
    for _ in range(100):
        text = "".join(rng.choices(PIECES, k=rng.randrange(6)))
        parsed = parser.parse_override(f"key={override_value(text)}").value()
        assert str(OmegaConf.create({"key": parsed}).key) == text
