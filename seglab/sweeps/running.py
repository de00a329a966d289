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
from hydra._internal.hydra import Hydra
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from seglab.config.build import convert
from seglab.config.compose import compose_in, hydra_session, quoted, respell
from seglab.core.command import HYDRA_SETTINGS, CommandContext, Pause, key_of
from seglab.core.console import Console, ProgressBar, show_messages
from seglab.core.errors import ConfigError, Interrupted, SeglabError
from seglab.core.files import as_json, atomic_write
from seglab.core.formatting import for_shell
from seglab.metrics.scores import Result
from seglab.sweeps import planning
from seglab.sweeps.halving import MOST_STEPS, Halving, Progress
from seglab.sweeps.job_runner import JobRunner
from seglab.sweeps.jobs import SEED, JobRecord, find_jobs
from seglab.sweeps.report import SweepReport, report, show_report

log = logging.getLogger(__name__)

PROGRESS, PROBES = "budget.json", ".probes"


def sweep(*overrides: str, config_dir: str | Path | None = None) -> SweepReport:
    """Run a sweep, as `seglab train -m OVERRIDES` does, and return its report.

    `config_dir` is a folder of your own config files, like `--config-dir` on the command line.
    A job that fails raises no error here: the report lists it.
    """
    folder = [] if config_dir is None else ["-cd", str(config_dir)]
    context = CommandContext.of(["seglab", "train", "-m", *folder, *overrides])
    with show_messages(), hydra_session(config_dir) as hydra:
        words = [*HYDRA_SETTINGS, *map(respell, overrides)]
        config = compose_in(hydra, "train", words, RunMode.MULTIRUN)
        (running := Sweep(hydra, "train", config, context)).run()
    comparison = report(running.folder)
    comparison.save(running.folder)
    return comparison


def run_sweep(hydra: Hydra, config_name: str, config: DictConfig, context: CommandContext) -> None:
    """Run a sweep for the command line, print its report, and raise if a job did not finish."""
    (running := Sweep(hydra, config_name, config, context)).run()
    show_report(running.folder)
    jobs = [job for job in find_jobs(running.folder) if job.record.attempt == running.attempt]
    if failed := sum(job.record.error is not None for job in jobs):
        retry = "" if running.plan.minutes else f" To retry them: {running.command}"
        raise SeglabError(f"{failed} of the jobs failed.{retry}")
    if late := sum(not (job.metrics or job.record.scoreless or job.stopped) for job in jobs):
        raise Interrupted(f"{late} of the jobs ran out of time. To continue:\n  {running.command}")


class Sweep:
    """A validated sweep with its folder. It hands its jobs to Hydra's launcher, or to a sweeper."""

    def __init__(
        self, hydra: Hydra, config_name: str, config: DictConfig, context: CommandContext
    ) -> None:
        self.plan = planning.plan_sweep(hydra, config_name, config)
        output_dir = convert(config.output_dir, Path, "output_dir").expanduser()
        name = planning.claim_name(output_dir, config, self.plan.dataset)
        words = [*context.words, *([f"name={name}"] if config.name is None else [])]
        self.folder, self.command = output_dir / name, for_shell(*words)
        self.attempt = uuid.uuid4().hex
        context = replace(context, words=words, sweep=self.folder, attempt=self.attempt)
        self.runner = JobRunner(
            output_dir, name, context, self.plan.swept_keys, self.plan.ablations, self.plan.baseline
        )
        self._hydra, self._config_name, self._launched = hydra, config_name, 0
        self._overrides = [
            *config.hydra.overrides.hydra,
            *config.hydra.overrides.task,
            *planning.optuna_settings(config),
            f"hydra.sweep.dir={quoted(self.folder)}",
        ]
        self._config = compose_in(hydra, config_name, self._overrides, RunMode.MULTIRUN)
        self._callbacks = Callbacks(self._config)

    def run(self) -> None:
        """Run every job that has not finished yet."""
        log.info("Sweeping in %s. To continue after a stop: %s", self.folder, self.command)
        try:
            if not planning.is_grid(self._config):
                # Optuna would warn of a failed job's missing score, after seglab gave the cause.
                logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
                self._hydra.multirun(self._config_name, self.runner.score, self._overrides, False)
                return
            self._callbacks.on_multirun_start(config=self._config, config_name=self._config_name)
            OmegaConf.save(self._config, self.folder / "multirun.yaml")
            if self.plan.minutes:
                TimedSweep(self).run()
            else:
                self._run_grid()
            self._callbacks.on_multirun_end(config=self._config, config_name=self._config_name)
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

    def launch(self, jobs: Sequence[list[str]], runner: JobRunner) -> list[Result | None]:
        """Run jobs, each given by its overrides, with Hydra's launcher. Return their results."""
        launcher = Plugins.instance().instantiate_launcher(
            hydra_context=HydraContext(self._hydra.config_loader, self._callbacks),
            task_function=runner.train,
            config=self._config,
        )
        first, self._launched = self._launched, self._launched + len(jobs)
        return [job.return_value for job in launcher.launch(jobs, first)]

    def _run_grid(self) -> None:
        jobs = [setting + repeat for setting in self.plan.settings for repeat in self.plan.repeats]
        # Launching a few jobs at a time lets a notebook's bar move, but can leave workers idle.
        few = Console().is_jupyter and self.plan.parallel
        size = max(self._config.hydra.sweeper.max_batch_size or few, 0) or len(jobs)
        with closing(_notebook_bar("Jobs", len(jobs))) as bar:
            for start in range(0, len(jobs), size):
                bar.draw(start)
                self.launch(jobs[start : start + size], replace(self.runner, total=len(jobs)))


class TimedSweep:
    """Runs the jobs that `Halving` asks for, and keeps its progress in the sweep's folder."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep, self._plan, self._file = sweep, sweep.plan, sweep.folder / PROGRESS
        jobs = [*self._plan.settings, *self._plan.repeats]
        self._jobs = [[w for w in job if key_of(w) not in ("name", "output_dir")] for job in jobs]
        self._progress = self._read_progress()
        self._bar = _notebook_bar("Seconds", round(60 * self._plan.minutes))

    def run(self) -> None:
        """Run or resume the sweep, so that it takes `sweep.minutes` in all."""
        plan = self._plan
        halving = Halving(
            minutes=plan.minutes,
            settings=len(plan.settings),
            repeats=len(plan.repeats),
            folds=len(plan.folds),
            parallel=plan.parallel,
            chooses_length=not plan.has_length,
            began=self._sweep.runner.context.began,
            progress=self._progress,
        )
        with closing(self._bar):
            self._bar.draw(round(self._progress.spent))
            halving.run(self)
        log.info(f"The sweep has taken {self._progress.spent / 60:.1f} of {plan.minutes:g} min.")

    def save(self) -> None:
        """Store the sweep's progress, and show it."""
        with atomic_write(self._file) as file:
            file.write(as_json({"jobs": self._jobs, "progress": asdict(self._progress)}))
        self._bar.draw(round(self._progress.spent))

    def probe(self, pause: Pause) -> Mapping[str, Any]:
        """Start throwaway runs of the baseline, and return what one had measured at the pause."""
        folder, plan = self._sweep.folder / PROBES, self._plan
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        words = self._words(0, plan.folds[0], MOST_STEPS)
        jobs = [[*words, f"{SEED}={plan.last_seed + copy}"] for copy in range(plan.parallel)]
        name = f"{self._sweep.runner.name}/{PROBES}"
        try:
            result, *_ = self._launch(jobs, pause, name=name, prints=False)
            if result is None:
                error = next(filter(None, (JobRecord.read(job).error for job in folder.iterdir())))
                raise SeglabError(f"The baseline failed: {error}")
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if not result.metrics.get("samples") or not result.metrics.get("paused"):
            raise ConfigError("sweep.minutes needs jobs that have a val split to be scored on.")
        return result.metrics

    def search(self, settings: Sequence[int], pause: Pause | None) -> list[float | None]:
        """Train to the pause, or else to the end. Return each mean score, or None for a failure."""
        repeats, scores = self._plan.repeats, list[float | None]()
        results = self._launch([self._words(n, each) for n in settings for each in repeats], pause)
        for start in range(0, len(results), len(repeats)):
            found = [result.score for result in results[start : start + len(repeats)] if result]
            scores.append(statistics.fmean(found) if len(found) == len(repeats) else None)
        return scores

    def confirm(self, runs: Sequence[tuple[int, int]]) -> bool:
        """Train each (setting, number of a fresh seed). Return whether all of them succeeded."""
        jobs = [
            self._words(setting, [*fold, f"{SEED}={self._plan.last_seed + 1 + seed}"])
            for setting, seed in runs
            for fold in self._plan.folds
        ]
        return all(self._launch(jobs, None, confirmation=True))

    def _words(self, setting: int, repeat: list[str], steps: int = 0) -> list[str]:
        length = [] if self._plan.has_length else [f"steps={steps or self._progress.steps}"]
        return [*self._plan.settings[setting], *length, *repeat]

    def _launch(
        self, jobs: list[list[str]], pause: Pause | None, **options: Any
    ) -> list[Result | None]:
        runner = replace(self._sweep.runner, baseline=self._words(0, []), **options)
        runner = replace(runner, context=replace(runner.context, pause=pause))
        return self._sweep.launch(jobs, runner)

    def _read_progress(self) -> Progress:
        """Return how far an earlier launch came. Raise ConfigError if it was of another sweep."""
        folder = self._sweep.folder
        saved = json.loads(self._file.read_bytes()) if self._file.exists() else {}
        if saved.get("jobs") == self._jobs:
            # A launch that was stopped in the middle of a job ran until that job last wrote.
            times = [file.stat().st_mtime for file in [self._file, *folder.glob("*/curves.csv")]]
            progress = Progress(**saved["progress"])
            progress.spent += max(times) - times[0]
            return progress
        if find_jobs(folder):
            raise ConfigError(
                f"{folder} holds a sweep of other jobs, and sweep.minutes plans a sweep as a "
                "whole. Repeat that sweep's overrides, or use another name."
            )
        return Progress()


def _notebook_bar(title: str, total: int) -> ProgressBar:
    """Return a bar that only a notebook draws. A terminal has room for the running job's bar."""
    return ProgressBar(title, total, drawn=Console().is_jupyter)
