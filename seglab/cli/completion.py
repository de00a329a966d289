"""Tab completion of commands, keys and the options of config groups. The shell adds paths."""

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
from seglab.config.precedence import SET_BY
from seglab.core.console import print_line
from seglab.core.errors import ConfigError, SeglabError

FLAGS = ("--cfg", "--config-dir", "--config-name", "--help", "--info", "--multirun", "--resolve")

# If the test `applies` passes, the shell runs the `query`, which prints one completion a line.
# If it prints none, the shell completes file names.
BASH_SCRIPT = r"""%(function)s() {
    COMPREPLY=()
    local program=${1/#\~/$HOME} script=${COMP_WORDS[1]} position=$COMP_CWORD
    %(applies)s || return
    local line=${COMP_LINE:0:COMP_POINT}
    COMPREPLY=($(COMP_LINE=$line %(query)s -sc query=bash 2>/dev/null))
    # Bash replaces only what follows the last =, so what stands before that is cut off.
    [[ ${line##* } == "$2" ]] || COMPREPLY=("${COMPREPLY[@]#*=}")
    [[ ${COMPREPLY[0]} != *[=.] ]] || compopt -o nospace
}
complete -o default -F %(function)s %(programs)s"""
ZSH_SCRIPT = r"""(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
%(function)s() {
    local program=${words[1]/#\~/$HOME} script=${words[2]} position=$((CURRENT - 1))
    %(applies)s || { _default; return; }
    local line="${words[1,CURRENT-1]} $PREFIX"
    local -a found=(${(f)"$(COMP_LINE=$line %(query)s -sc query=bash 2>/dev/null)"})
    if compset -P 1 '*='; then found=(${found#*=}); fi
    (( $#found )) || { _files; return; }
    compadd -S '' -- ${(M)found:#*[=.]}
    compadd -- ${found:#*[=.]}
}
compdef %(function)s %(programs)s"""
SCRIPTS = {"bash": BASH_SCRIPT, "zsh": ZSH_SCRIPT}
PLAIN_ARGUMENTS = {"cache": ["list", "clear"], "completion": list(SCRIPTS)}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="seglab completion",
        description=__doc__,
        epilog='Put this in ~/.bashrc or ~/.zshrc: eval "$(seglab completion)"',
    )
    usual = "zsh" if os.environ.get("SHELL", "").endswith("zsh") else "bash"
    parser.add_argument("shell", nargs="?", choices=SCRIPTS, default=usual, help="default: $SHELL")
    print_line(_script(parser.parse_args(arguments).shell, ["seglab"]))


def shell_completion(arguments: Sequence[str], command: str, program: Sequence[str]) -> None:
    """Handle Hydra's tab completion flag: `-sc install=SHELL` or `-sc query=SHELL`.

    `install` prints a completion script for `program`, such as `python train.py`. `query` prints
    the completions of the line being typed.
    """
    action, _, shell = " ".join(arguments).partition("=")
    if action not in ("install", "query") or shell not in SCRIPTS:
        raise ConfigError("-sc takes install=SHELL, where SHELL is bash or zsh.")
    if action == "install":
        print_line(_script(shell, program))
    else:
        print_line("\n".join(complete(os.environ.get("COMP_LINE", ""), command)))


def complete(line: str, script_command: str = "train") -> list[str]:
    """Return the tab completions of the last word of a command line.

    If the line runs a script such as train.py, it is completed as the command `script_command`.
    """
    *before, word = re.split(r" +", line)
    scripts = [at for at, name in enumerate(before[:2]) if name.endswith(".py")]
    typed = [script_command, *before[scripts[0] + 1 :]] if scripts else before[1:]
    found: Sequence[str] = ()
    if not typed:
        found = [*HYDRA_COMMANDS, *PLAIN_COMMANDS]
    elif typed[0] not in HYDRA_COMMANDS:
        found = PLAIN_ARGUMENTS.get(typed[-1], ())
    elif word.startswith("-"):
        found = FLAGS
    elif typed[-1] not in ("-cd", "--config-dir"):
        with suppress(SeglabError):  # The command reports the error when it is run.
            found = _overrides(typed[0], typed[1:], word)
    return sorted({candidate for candidate in found if candidate.startswith(word)})


def _script(shell: str, program: Sequence[str]) -> str:
    function, programs, query, applies = "_seglab", "seglab", '"$program" train', "true"
    if program[0] == "python":  # Other Python scripts get the default completion, and never run.
        function, programs, query = "_seglab_script", "python python3", '"$program" "$script"'
        own = shlex.quote(str(Path(program[1]).resolve()))
        applies = f"[[ $position -gt 1 && $script -ef {own} ]]"
    parts = {"function": function, "programs": programs, "query": query, "applies": applies}
    return SCRIPTS[shell] % parts


def _overrides(command: str, before: list[str], word: str) -> list[str]:
    """Complete a partly typed override: config keys, or a group's options after `GROUP=`."""
    folder = re.search(r"(?:-cd|--config-dir)[ =](\S+)", " ".join(before))
    key, equals, _ = word.lstrip("+~").partition("=")
    with hydra_session(folder[1] if folder else None) as hydra:
        if equals:
            start = re.sub(r"[^=,]*$", "", word)  # Keep the `a,` of `key=a,b`.
            return [start + option for option in _options(hydra, key)]
        section, groups = _settings(hydra, command, before)
    *parents, last = key.split(".")
    for name in parents:
        section = section[name] if isinstance(section.get(name), dict) else {}
    names = [] if parents else [f"{group}=" for group in groups]
    for name, value in section.items():
        names.append(f"{name}." if isinstance(value, dict) and value else f"{name}=")
    return [word.removesuffix(last) + name for name in names]


def _options(hydra: Hydra, group: str) -> list[str]:
    return hydra.config_loader.get_group_options(group) if re.fullmatch(r"\w[\w/]*", group) else []


def _settings(hydra: Hydra, name: str, before: list[str]) -> tuple[dict[Any, Any], list[str]]:
    """Return the config as a dict, and its group names, given the group options typed so far."""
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
    groups = groups_of(config)
    settings: Any = OmegaConf.to_container(without_hydra(config))
    settings.pop(SET_BY, None)
    return settings | saved, groups
