"""Tab completion of commands, keys, the options of config groups, and paths."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from omegaconf import OmegaConf

from seglab.cli import HYDRA_COMMANDS, PLAIN_COMMANDS
from seglab.cli.help import groups_of
from seglab.config.compose import compose_in, hydra_session, respell, without_hydra
from seglab.config.from_checkpoint import CHECKPOINT_COMMANDS, SECTIONS
from seglab.config.layers import SET_BY
from seglab.core.console import print_line
from seglab.core.errors import ConfigError, SeglabError

SHELLS = ("bash", "zsh")
FLAGS = ("--cfg", "--config-dir", "--config-name", "--help", "--info", "--multirun", "--resolve")
FOLDER_FLAGS, NAME_FLAGS = ("-cd", "--config-dir"), ("-cn", "--config-name")
PLAIN_ARGUMENTS = {"cache": ("list", "clear"), "completion": SHELLS}
PATH_KEY = re.compile(r"input|output|checkpoint|init_from|.*[._](root|dir|path)")

# If the test `@APPLIES@` passes, the shell runs `@QUERY@`, which prints a whole word a line.
BASH_SCRIPT = r"""@FUNCTION@() {
    COMPREPLY=()
    local program=${1/#\~/$HOME} script=${COMP_WORDS[1]} position=$COMP_CWORD
    @APPLIES@ || { compopt -o default; return; }
    local line=${COMP_LINE:0:COMP_POINT} word
    # Bash replaces only what follows the last = or :, so what stands before that is cut off.
    local kept=${line%"$2"}
    kept=${kept##* }
    while IFS= read -r word; do
        word=${word#"${kept//[\"\']/}"}
        if [[ -n $word && $kept != *[\"\']* ]]; then
            printf -v word %q "$word"
            word=${word/#\\~/\~}
            word=${word//\\,/,}
        fi
        COMPREPLY+=("$word")
    done < <(COMP_LINE=$line COMP_POINT= @QUERY@ 2>/dev/null)
    [[ ${COMPREPLY[0]} != *[=./] ]] || compopt -o nospace
}
complete -F @FUNCTION@ @PROGRAMS@"""
ZSH_SCRIPT = r"""(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
@FUNCTION@() {
    local program=${words[1]/#\~/$HOME} script=${words[2]} position=$((CURRENT - 1))
    @APPLIES@ || { _default; return; }
    local line="${words[1,CURRENT-1]} $QIPREFIX$PREFIX"
    local -a found=(${(f)"$(COMP_LINE=$line COMP_POINT= @QUERY@ 2>/dev/null)"})
    if compset -P 1 '*='; then found=(${found#*=}); fi
    if compset -P '\~/'; then found=(${found#\~/}); fi
    compadd -S '' -- ${(M)found:#*[=./]}
    compadd -- ${found:#*[=./]}
    (( $#found ))
}
compdef @FUNCTION@ @PROGRAMS@"""
INSTALL = {"bash": BASH_SCRIPT, "zsh": ZSH_SCRIPT}
UNINSTALL = {"bash": "complete -r @PROGRAMS@", "zsh": "compdef -d @PROGRAMS@"}


def main(arguments: list[str]) -> None:
    """Run `seglab completion [bash|zsh]`."""
    parser = argparse.ArgumentParser(
        prog="seglab completion",
        description=__doc__,
        epilog='Put this in ~/.bashrc or ~/.zshrc: eval "$(seglab completion)"',
    )
    usual = "zsh" if os.environ.get("SHELL", "").endswith("zsh") else "bash"
    parser.add_argument("shell", nargs="?", choices=SHELLS, default=usual, help="default: $SHELL")
    print_line(_script(INSTALL[parser.parse_args(arguments).shell], ["seglab"]))


def shell_completion(arguments: Sequence[str], command: str, program: Sequence[str]) -> None:
    """Answer Hydra's `-sc ACTION=SHELL`. `program` is how the user called the command."""
    action, _, shell = " ".join(arguments).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in SHELLS:
        raise ConfigError("-sc takes install=SHELL or uninstall=SHELL, where SHELL is bash or zsh.")
    if action != "query":
        print_line(_script((INSTALL if action == "install" else UNINSTALL)[shell], program))
        return
    line, point = os.environ.get("COMP_LINE", ""), os.environ.get("COMP_POINT", "")
    for word in complete(line[: int(point)] if point.isdigit() else line, command):
        print_line(word)


def complete(line: str, script_command: str = "train") -> list[str]:
    """Return the completions of a line's last word. A script (train.py) runs `script_command`."""
    *before, word = _words(line)
    if not before:
        return []
    scripts = [at for at, name in enumerate(before[:2]) if name.endswith(".py")]
    typed = [script_command, *before[scripts[0] + 1 :]] if scripts else before[1:]
    found: Sequence[str] = ()
    if not typed:
        found = [*HYDRA_COMMANDS, *PLAIN_COMMANDS]
    elif typed[0] in HYDRA_COMMANDS:
        with suppress(SeglabError):  # The command reports the error when it is run.
            found = _arguments(typed[0], typed[1:], word)
    elif typed[0] in PLAIN_COMMANDS:
        found = (not typed[1:] and PLAIN_ARGUMENTS.get(typed[0])) or _paths(word)
    return sorted({candidate for candidate in found if candidate.startswith(word)})


def _script(template: str, program: Sequence[str]) -> str:
    parts = {
        "@FUNCTION@": "_seglab",
        "@PROGRAMS@": "seglab",
        "@APPLIES@": "true",
        "@QUERY@": '"$program" train -sc query=bash',
    }
    if program[0] == "python":
        # Other Python scripts get the shell's default completion, and are never run.
        own = shlex.quote(str(Path(program[1]).resolve()))
        parts = {
            "@FUNCTION@": "_seglab_script",
            "@PROGRAMS@": "python python3",
            "@APPLIES@": f"[[ $position -gt 1 && $script -ef {own} ]]",
            "@QUERY@": '"$program" "$script" -sc query=bash',
        }
    return re.sub("|".join(parts), lambda match: parts[match[0]], template)


def _words(line: str) -> list[str]:
    """Split a command line. Its last word is being typed, so it may be empty or half quoted."""
    for closing in ("", "'", '"'):
        with suppress(ValueError):
            *before, last = shlex.split(f"{line}\0{closing}")
            return [*before, last.removesuffix("\0")]
    return [""]


def _arguments(command: str, before: list[str], word: str) -> Sequence[str]:
    previous = before[-1] if before else ""
    if previous in FOLDER_FLAGS:
        return [path for path in _paths(word) if path.endswith("/")]
    if previous in ("-c", "--cfg"):
        return ["job", "hydra", "all"]
    if word.startswith("-"):
        return FLAGS
    config_name = _flag_value(before, NAME_FLAGS) or command
    with hydra_session(_flag_value(before, FOLDER_FLAGS)) as hydra:
        if previous in NAME_FLAGS:
            return hydra.config_loader.get_group_options("")
        bare = word.lstrip("+~")
        sign = word.removesuffix(bare)
        complete_override = _values if "=" in bare else _keys
        return [sign + found for found in complete_override(hydra, config_name, before, bare)]


def _flag_value(words: list[str], spellings: Sequence[str]) -> str | None:
    for word, following in zip(words, [*words[1:], None], strict=False):
        flag, _, attached = word.partition("=")
        if flag in spellings:
            return attached or following
    return None


def _keys(hydra: Hydra, config_name: str, before: list[str], word: str) -> list[str]:
    settings, groups = _settings(hydra, config_name, before)
    parent, dot, _ = word.rpartition(".")
    section = _select(settings, parent) if dot else settings
    found = [f"{group}=" for group in groups]
    for name, value in section.items() if isinstance(section, dict) else ():
        found.append(f"{parent}{dot}{name}{'.' if isinstance(value, dict) and value else '='}")
    return found


def _values(hydra: Hydra, config_name: str, before: list[str], word: str) -> list[str]:
    key, _, values = word.partition("=")
    value = values.rpartition(",")[2]
    if PATH_KEY.fullmatch(key) or "/" in value:
        found = _paths(value)
    else:
        found = _options(hydra, key)
        if not found and isinstance(_select(_settings(hydra, config_name, before)[0], key), bool):
            found = ["true", "false"]
    return [word.removesuffix(value) + candidate for candidate in found]


def _options(hydra: Hydra, group: str) -> list[str]:
    return hydra.config_loader.get_group_options(group) if re.fullmatch(r"\w[\w/]*", group) else []


def _settings(hydra: Hydra, name: str, before: list[str]) -> tuple[dict[Any, Any], list[str]]:
    """Compose the config with the group options typed so far. Return it and its groups."""
    choices = [
        respell(word.partition(",")[0])
        for word in before
        if "=" in word and _options(hydra, word.partition("=")[0].lstrip("+"))
    ]
    saved: dict[Any, Any] = {}
    if name in CHECKPOINT_COMMANDS:
        # Reading the checkpoint would import torch, so the keys of `train` are offered instead.
        training = _settings(hydra, "train", before)[0]
        saved, choices = {section: training[section] for section in SECTIONS}, []
    config = compose_in(hydra, name, choices)
    settings = OmegaConf.to_container(without_hydra(config))
    assert isinstance(settings, dict)
    settings.pop(SET_BY, None)
    return settings | saved, groups_of(config)


def _select(settings: Any, key: str) -> Any:
    for name in key.split("."):
        settings = settings.get(name) if isinstance(settings, dict) else None
    return settings


def _paths(start: str) -> list[str]:
    """Return the entries of the folder that `start` is in. Folders end in a slash."""
    folder, slash, name = start.rpartition("/")
    folder += slash
    try:
        with os.scandir(Path(folder).expanduser()) as entries:
            shown = (e for e in entries if name.startswith(".") or not e.name.startswith("."))
            return [folder + entry.name + ("/" if entry.is_dir() else "") for entry in shown]
    except (OSError, RuntimeError):  # `~nobody` raises RuntimeError.
        return []
