"""Starting from the weights of another model."""

from __future__ import annotations

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from seglab.checkpoint.format import load_checkpoint
from seglab.checkpoint.run_folder import find_checkpoint
from seglab.core.errors import ConfigError
from seglab.models.weight_files import read_file, weights_in

log = logging.getLogger(__name__)

LEAST_SHARE_TRANSFERRED = 0.5
LONGEST_PREFIX = 5


def is_seglab_checkpoint(path: Path) -> bool:
    """Whether a file or a run's folder is seglab's own, and so knows what it was trained on."""
    return _is_seglabs(read_file(find_checkpoint(path)))


def transfer_weights(path: Path, model: nn.Module) -> None:
    """Copy every tensor of a file that fits the model; a head for other classes does not."""
    content = read_file(find_checkpoint(path))
    offered = load_checkpoint(path).weights if _is_seglabs(content) else weights_in(content, path)
    own = model.state_dict()
    fitting = matching_weights(offered, own)
    if not fitting or _size(fitting) < LEAST_SHARE_TRANSFERRED * min(_size(own), _size(offered)):
        raise ConfigError(
            f"init_from: only {len(fitting)} of this model's {len(own)} tensors are in {path}, "
            f"by name and shape. It has {_example(offered)}, and the model {_example(own)}. "
            "Use the model settings that it was trained with; a run's config.yaml lists them."
        )
    model.load_state_dict(fitting, strict=False)
    fresh = list(dict.fromkeys(name.rpartition(".")[0] for name in own if name not in fitting))
    listed = ", ".join(fresh[:3]) + (f" and {len(fresh) - 3} more" if len(fresh) > 3 else "")
    log.info("Starting from %s%s.", path, f", except for {listed}" if fresh else "")


def matching_weights(offered: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The offered tensors under the model's names, by the one swap of prefixes that fits most."""
    places = defaultdict(list)
    for name, tensor in own.items():
        for prefix, rest in _splits(name):
            places[rest, tensor.shape].append((prefix, name))
    matches: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    sizes: Counter[tuple[str, str]] = Counter()
    for name, tensor in offered.items():
        for prefix, rest in _splits(name):
            for own_prefix, own_name in places.get((rest, tensor.shape), ()):
                matches[prefix, own_prefix][own_name] = tensor
                sizes[prefix, own_prefix] += tensor.numel()
    return matches[sizes.most_common(1)[0][0]] if sizes else {}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a prefix and the rest."""
    # torch.compile adds a level anywhere, and timm's feature extractors call `stages.0` `stages_0`.
    parts = re.sub(r"_(?=\d+\.)", ".", name.replace("_orig_mod.", "")).split(".")
    for count in range(min(len(parts), LONGEST_PREFIX + 1)):
        yield ".".join(parts[:count]), ".".join(parts[count:])


def _is_seglabs(content: Any) -> bool:
    return isinstance(content, dict) and all(key in content for key in ("format_version", "labels"))


def _example(weights: Mapping[str, Tensor]) -> str:
    return next((f"{name!r:.80} {list(x.shape)}" for name, x in weights.items()), "none")


def _size(weights: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in weights.values())
