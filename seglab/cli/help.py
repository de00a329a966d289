"""Print `seglab COMMAND --help`. Each key is described by its comment in the config file."""

import shutil
import textwrap
from collections.abc import Iterator

import yaml
from hydra._internal.hydra import Hydra
from omegaconf import MISSING, DictConfig

from seglab.cli import HYDRA_COMMANDS
from seglab.config.from_checkpoint import CHECKPOINT_COMMANDS
from seglab.core.console import print_line
from seglab.core.locations import config_folder

EXAMPLES = {
    "train": (
        "dataset=folder dataset.root=data/cells dataset.classes=2 epochs=20",
        "-m name=seeds seed=0,1,2",
    ),
    "check": ("dataset=folder dataset.root=data/cells",),
    "preview": ("dataset=camvid dataset.root=data/CamVid", "view=steps sample=0"),
    "evaluate": ("checkpoint=outputs/cells", "checkpoint=outputs/cells split=test tta.flip=true"),
    "predict": ("checkpoint=outputs/cells input=new_images output=masks",),
    "suggest": ("input=photos count=10 output=round1", "input=photos checkpoint=outputs/cells"),
    "export": ("checkpoint=outputs/cells output=cells.onnx",),
}
WIDEST, NARROWEST = 100, 60

Key = tuple[str, str, str]
"""A config key, its default, and the comment beside it in the YAML file."""


def own_keys(command: str) -> list[Key]:
    """Return the name, default and YAML comment of each command option outside a config group."""
    if command in CHECKPOINT_COMMANDS:
        return list({key[0]: key for key in (*_keys_of("restored"), *_keys_of(command))}.values())
    if command == "train":
        return [*_keys_of(command), *(key for key in _keys_of("data") if "." not in key[0])]
    return _keys_of(command)


def groups_of(config: DictConfig) -> list[str]:
    """Return the names of the top-level config groups, read from the config's `hydra` node."""
    return sorted(group for group in config.hydra.runtime.choices if "/" not in group)


def print_help(hydra: Hydra, command: str, config: DictConfig) -> None:
    """Print a command's help: its config keys, examples, and the options of each config group."""
    keys = [_key_row(*key) for key in own_keys(command)]
    examples = "\n".join(f"  seglab {command} {example}" for example in EXAMPLES[command])
    groups = []
    for group in groups_of(config):
        chosen = config.hydra.runtime.choices[group]
        options = hydra.config_loader.get_group_options(group)
        groups.append((group, ", ".join(f"{x}*" if x == chosen else x for x in options)))
    shared = "" if command == "train" else "The keys of `seglab train --help` work here too.\n"
    given = "[GROUP=OPTION ...]"
    if command in CHECKPOINT_COMMANDS:
        shared = "The dataset, transforms, tiling and model come from the checkpoint.\n"
        given = "checkpoint=FILE"
    sections = [
        f"usage: seglab {command} [-m] [-cd FOLDER] [GROUP=OPTION ...] [KEY=VALUE ...]",
        f"{HYDRA_COMMANDS[command]}.",
        f"Keys, with their defaults:\n{_table(keys)}",
        f"Examples:\n{examples}",
        f"Groups, with * on the option in use:\n{_table(groups)}",
        f"{shared}To see every key: seglab {command} {given} --cfg job",
    ]
    print_line("\n\n".join(sections))


def _key_row(name: str, default: str, comment: str) -> tuple[str, str]:
    if default == MISSING:
        return f"{name}=", f"required: {comment}"
    if "dataset.suggested" in default:
        return f"{name}=", f"{comment}. The default depends on the dataset"
    return f"{name}={default}", comment


def _table(rows: list[tuple[str, str]]) -> str:
    width = min(max(shutil.get_terminal_size((WIDEST, 0)).columns, NARROWEST), WIDEST)
    indent = max(len(name) for name, _ in rows) + 4
    wrapper = textwrap.TextWrapper(width, subsequent_indent=" " * indent, break_long_words=False)
    return "\n".join(wrapper.fill(f"  {name}".ljust(indent) + text) for name, text in rows)


def _keys_of(config_name: str) -> list[Key]:
    text = (config_folder() / "seglab" / f"{config_name}.yaml").read_text(encoding="utf-8")
    return list(_leaves(yaml.compose(text, yaml.SafeLoader), text, ""))


def _leaves(mapping: yaml.MappingNode, text: str, prefix: str) -> Iterator[Key]:
    for key, value in mapping.value:
        name = prefix + key.value
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from _leaves(value, text, f"{name}.")
        elif name != "defaults":
            start, end = value.start_mark.index, value.end_mark.index
            comment = text[end:].partition("\n")[0].partition("#")[2].strip()
            yield name, text[start:end].replace(", ", ","), comment
