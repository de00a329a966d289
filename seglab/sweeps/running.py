"""`seglab train -m` and `seglab.sweep`: launch a sweep's jobs, then compare their scores."""

from __future__ import annotations

import json
import logging
import shutil
import statistics
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from seglab.checkpoint.run_folder import RunFolder, make_folder
from seglab.config.build import convert
from seglab.config.compose import compose_in, hydra_session, quoted, respell
from seglab.config.datasets import build_dataset
from seglab.config.precedence import sets_length
from seglab.core import slurm
from seglab.core.command import HYDRA_SETTINGS, CommandContext, Pause, key_of
from seglab.core.console import Console, ProgressBar, show_messages
from seglab.core.errors import ConfigError, Interrupted, SeglabError
from seglab.core.files import as_json, atomic_write
from seglab.core.formatting import for_shell
from seglab.metrics.scores import Result
from seglab.sources.output_guard import refuse_output_in_dataset
from seglab.sweeps.halving import MOST_STEPS, Halving, Progress
from seglab.sweeps.job_runner import JobRunner
from seglab.sweeps.jobs import SEED, JobRecord, find_jobs
from seglab.sweeps.planning import Plan
from seglab.sweeps.report import SweepReport, report, show_report

log = logging.getLogger(__name__)

PROGRESS, PROBES, HYDRA_RECORD = "budget.json", ".probes", "multirun.yaml"


def sweep(*overrides: str, config_dir: str | Path | None = None) -> SweepReport:
    """Run a sweep, as `seglab train -m OVERRIDES` does, and return its report.

    `config_dir` is a folder of your own config files, like `--config-dir` on the command line.
    A job that fails raises no error here: the report lists it.
    """
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    context = CommandContext.of(["seglab", "train", "-m", *folder, *overrides])
    with show_messages(), hydra_session(config_dir) as hydra:
        words = [*HYDRA_SETTINGS, *map(respell, overrides)]
        plan = Plan(hydra, "train", compose_in(hydra, "train", words, RunMode.MULTIRUN))
        running = TimedSweep(plan, context) if plan.minutes else Sweep(plan, context)
        running.run()
    comparison = report(running.folder)
    comparison.save(running.folder)
    return comparison


def run_sweep(plan: Plan, context: CommandContext) -> None:
    """Run a sweep for the command line, print its report, and raise if a job did not finish."""
    running = TimedSweep(plan, context) if plan.minutes else Sweep(plan, context)
    running.run()
    show_report(running.folder)
    jobs = [job for job in find_jobs(running.folder) if job.record.attempt == running.attempt]
    if failed := sum(job.record.error is not None for job in jobs):
        retry = "" if plan.minutes else f" To retry them: {running.command}"
        raise SeglabError(f"{failed} of the jobs failed.{retry}")
    if late := sum(not (job.metrics or job.record.scoreless or job.stopped_at) for job in jobs):
        raise Interrupted(f"{late} of the jobs ran out of time. To continue:\n  {running.command}")


class Sweep:
    """Creates a planned sweep's folder, and hands its jobs to Hydra's launcher or to a sweeper."""

    def __init__(self, plan: Plan, context: CommandContext) -> None:
        config, run = plan.config, _claim_folder(plan)
        words = [*context.words, *([f"name={run.name}"] if config.name is None else [])]
        self.plan, self.folder, self.command = plan, run.path, for_shell(*words)
        self.attempt, self._launched = uuid.uuid4().hex, 0
        context = replace(context, words=words, sweep=self.folder, attempt=self.attempt)
        self.runner = JobRunner(run, context, plan.swept_keys, plan.ablations, plan.baseline)
        self._overrides = [*config.hydra.overrides.hydra, *config.hydra.overrides.task]
        self._overrides += [*_optuna_settings(config), f"hydra.sweep.dir={quoted(self.folder)}"]
        self._config = compose_in(plan.hydra, plan.config_name, self._overrides, RunMode.MULTIRUN)
        self._callbacks = Callbacks(self._config)

    def run(self) -> None:
        log.info("Sweeping in %s. To continue after a stop: %s", self.folder, self.command)
        name = self.plan.config_name
        try:
            if not self.plan.is_grid:
                # Optuna would warn of a failed job's missing score, after seglab gave the cause.
                logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
                self.plan.hydra.multirun(name, self.runner.score, self._overrides, False)
                return
            self._callbacks.on_multirun_start(config=self._config, config_name=name)
            OmegaConf.save(self._config, self.folder / HYDRA_RECORD)
            self._run_jobs()
            self._callbacks.on_multirun_end(config=self._config, config_name=name)
        except KeyboardInterrupt:
            raise Interrupted(f"Stopped. To continue the sweep:\n  {self.command}") from None
        except SeglabError:
            raise
        except Exception as error:  # A job's process died, and each launcher has its own error.
            if find_jobs(self.folder):
                show_report(self.folder)
            cause = str(error).strip().partition("\n")[0]
            raise SeglabError(
                f"The launcher or sweeper failed ({type(error).__name__}: {cause})\n"
                f"What is finished or saved is kept. To continue: {self.command}"
            ) from error

    def _run_jobs(self) -> None:
        jobs = [setting + repeat for setting in self.plan.settings for repeat in self.plan.repeats]
        # Launching a few jobs at a time lets a notebook's bar move, but can leave workers idle.
        few = Console().is_jupyter and self.plan.parallel
        size = max(self._config.hydra.sweeper.max_batch_size or few, 0) or len(jobs)
        with closing(_notebook_bar("Jobs", len(jobs))) as bar:
            for start in range(0, len(jobs), size):
                bar.draw(start)
                self._launch(jobs[start : start + size], total=len(jobs))

    def _launch(self, jobs: Sequence[list[str]], **options: Any) -> list[Result | None]:
        """Run jobs, each given by its overrides. The `options` are those of `JobRunner`."""
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(self.plan.hydra.config_loader, self._callbacks),
            task_function=replace(self.runner, **options).train,
            config=self._config,
        )
        first, self._launched = self._launched, self._launched + len(jobs)
        return [job.return_value for job in launcher.launch(jobs, first)]


class TimedSweep(Sweep):
    """The `Trainer` of `Halving`: it runs the jobs asked for, and keeps the progress in a file."""

    def _run_jobs(self) -> None:
        plan = self.plan
        seeds = [int(word.partition("=")[2]) for word in plan.columns.get(SEED, ())]
        self._last_seed = max([*seeds, plan.job_config.seed])
        self._has_length = sets_length(plan.job_config)
        jobs = [*plan.settings, *plan.repeats]
        self._jobs = [[w for w in job if key_of(w) not in ("name", "output_dir")] for job in jobs]
        self._progress = self._read_progress()
        halving = Halving(
            minutes=plan.minutes,
            settings=len(plan.settings),
            repeats=len(plan.repeats),
            folds=len(plan.folds),
            parallel=plan.parallel,
            chooses_length=not self._has_length,
            began=self.runner.context.began,
            progress=self._progress,
        )
        with closing(_notebook_bar("Seconds", round(60 * plan.minutes))) as self._bar:
            self._bar.draw(round(self._progress.spent))
            halving.run(self)
        log.info(f"The sweep has taken {self._progress.spent / 60:.1f} of {plan.minutes:g} min.")

    def save(self) -> None:
        with atomic_write(self.folder / PROGRESS) as file:
            file.write(as_json({"jobs": self._jobs, "progress": asdict(self._progress)}))
        self._bar.draw(round(self._progress.spent))

    def probe(self, pause: Pause) -> Mapping[str, Any]:
        probes = RunFolder(self.folder / PROBES, f"{self.runner.sweep.name}/{PROBES}")
        shutil.rmtree(probes.path, ignore_errors=True)
        probes.path.mkdir()
        words = [*self._words(0, MOST_STEPS), *self.plan.folds[0]]
        jobs = [[*words, f"{SEED}={self._last_seed + copy}"] for copy in range(self.plan.parallel)]
        try:
            result, *_ = self._launch(jobs, pause=pause, sweep=probes, prints=False)
            if result is None:
                errors = (JobRecord.read(job).error for job in probes.path.iterdir())
                raise SeglabError(f"The baseline failed: {next(filter(None, errors))}")
        finally:
            shutil.rmtree(probes.path, ignore_errors=True)
        if not result.metrics.get("samples") or not result.metrics.get("paused"):
            raise ConfigError("sweep.minutes needs jobs that have a val split to be scored on.")
        return result.metrics

    def search(self, settings: Sequence[int], pause: Pause | None) -> list[float | None]:
        repeats, scores = self.plan.repeats, list[float | None]()
        jobs = [self._words(setting) + repeat for setting in settings for repeat in repeats]
        results = self._launch(jobs, pause=pause, baseline=self._words(0))
        for start in range(0, len(results), len(repeats)):
            found = [result.score for result in results[start : start + len(repeats)] if result]
            scores.append(statistics.fmean(found) if len(found) == len(repeats) else None)
        return scores

    def confirm(self, runs: Sequence[tuple[int, int]]) -> bool:
        jobs = [
            [*self._words(setting), *fold, f"{SEED}={self._last_seed + 1 + seed}"]
            for setting, seed in runs
            for fold in self.plan.folds
        ]
        return all(self._launch(jobs, confirmation=True, baseline=self._words(0)))

    def _words(self, setting: int, steps: int = 0) -> list[str]:
        length = [] if self._has_length else [f"steps={steps or self._progress.steps}"]
        return [*self.plan.settings[setting], *length]

    def _read_progress(self) -> Progress:
        """Return how far an earlier launch came. Raise ConfigError if it was of another sweep."""
        file = self.folder / PROGRESS
        saved = json.loads(file.read_bytes()) if file.exists() else {}
        if saved.get("jobs") == self._jobs:
            # A launch that was stopped in the middle of a job ran until that job last wrote.
            times = [each.stat().st_mtime for each in [file, *self.folder.glob("*/curves.csv")]]
            progress = Progress(**saved["progress"])
            progress.spent += max(times) - times[0]
            return progress
        if find_jobs(self.folder):
            raise ConfigError(
                f"{self.folder} holds a sweep of other jobs, and sweep.minutes plans a sweep as a "
                "whole. Repeat that sweep's overrides, or use another name."
            )
        return Progress()


def _claim_folder(plan: Plan) -> RunFolder:
    """Create the sweep's folder, with the config's `name` or a generated one."""
    config, request = plan.config, list(plan.config.hydra.overrides.task)
    output_dir = convert(config.output_dir, Path, "output_dir")
    name = slurm.folder_name(output_dir, request) if config.name is None else str(config.name)
    refuse_output_in_dataset(output_dir / (name or "new"), build_dataset(plan.job_config))
    folder = make_folder(output_dir, name)
    if folder.record.exists():
        raise ConfigError(f"{folder.path} holds a single run. Give the sweep another name.")
    if (file := folder.path / HYDRA_RECORD).exists() and b"seglab" not in file.read_bytes():
        raise ConfigError(f"{folder.path} holds another program's sweep. Use another name.")
    return folder


def _optuna_settings(config: DictConfig) -> list[str]:
    """Return overrides for Optuna, such as to maximise the score. Skip keys that the user typed."""
    if "optuna" not in config.hydra.sweeper._target_:
        return []
    # Every monitored score rises as a model improves, and a failed trial must not end the study.
    settings = ["hydra.sweeper.direction=maximize", "hydra.sweeper.max_failure_rate=1.0"]
    if config.hydra.sweeper.sampler.get("seed", 0) is None:
        # With a seed, a repeated sweep proposes the same trials and finds them finished.
        settings.append("hydra.sweeper.sampler.seed=0")
    typed = set(map(key_of, config.hydra.overrides.hydra))
    return [setting for setting in settings if key_of(setting) not in typed]


def _notebook_bar(title: str, total: int) -> ProgressBar:
    """Return a bar that only a notebook draws. A terminal has room for the running job's bar."""
    return ProgressBar(title, total, drawn=Console().is_jupyter)
