"""Lets the contenders of one case take turns, and sets their figures against its target."""

import argparse
import dataclasses
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmark_data import Data, given_data, make_data, takes_images
from contenders import (
    PEER_NAMES,
    BudgetError,
    ContenderError,
    Result,
    measure_peer,
    measure_spikefit,
    say,
    spikefit_name,
)
from jobs import MOST_GROWTH, MOST_SLOWDOWN, SCALE, Case, Job
from machine import MIB
from model_file import Spec, find_model, read_model, with_neuron


class Comparison:
    def __init__(self, name: str, case: Case, options: argparse.Namespace) -> None:
        self.name, self.case, self.options = name, case, options
        self.results: list[Result] = []
        self.failures: dict[str, str] = {}
        self.data = ""
        self.held_to_target: Result | None = None
        self.built_in: Result | None = None
        self._budgets = None if case.peer_share else case.budgets
        self._jobs: dict[tuple[int, int], Job] = {}

    @property
    def peers(self) -> list[Result]:
        return [result for result in self.results if result.peer]

    def cost(self, result: Result) -> float:
        """Seconds for an epoch, or else for one sample at one timestep."""
        return result.time / (1 if self.case.whole_epoch else result.batch * result.timesteps)

    @property
    def baseline(self) -> Result | None:
        if self.case.scaling:
            return self.held_to_target
        return min(self.peers, key=self.cost, default=None)

    def verdict(self, result: Result) -> str:
        if result is self.built_in and self.held_to_target:
            ratio = self.cost(self.held_to_target) / self.cost(result)
            word = "met" if ratio <= MOST_SLOWDOWN else "MISSED"
            return f"{word}: equations take {ratio:.2f} times this, at most {MOST_SLOWDOWN:g}"
        baseline = self.baseline
        if baseline is None or result is baseline:
            return ""
        ratio = self.cost(result) / self.cost(baseline)
        if self.case.scaling:
            met = ratio <= 1 + MOST_GROWTH
            return f"{'met' if met else 'MISSED'}: {ratio - 1:+.0%}, at most {MOST_GROWTH:+.0%}"
        if self.case.speed_up is None or result is not self.held_to_target:
            return ""
        met = 1 / ratio >= self.case.speed_up
        return f"{'met' if met else 'MISSED'}: at least {self.case.speed_up:g}"

    def _data_for(self, model: Spec, samples: int) -> Data:
        options = self.options
        if self.case.whole_epoch:
            return Data(options.fashion, "Fashion-MNIST")
        if options.data and (not options.cases or takes_images(model)):
            return given_data(options.data)
        folder = Path(tempfile.mkdtemp(dir=options.scratch))
        return make_data(model, samples, options.device, folder)

    def _job(self, more_samples: int = 1, more_time: int = 1) -> Job:
        if (more_samples, more_time) in self._jobs:
            return self._jobs[more_samples, more_time]
        case, options = self.case, self.options
        path = find_model(case.model).resolve()
        if case.neuron:
            path = with_neuron(path, case.neuron, Path(tempfile.mkdtemp(dir=options.scratch)))
        model = read_model(path)
        model["timesteps"] = (options.timesteps or model["timesteps"]) * more_time
        batch = case.batch * more_samples
        data = self._data_for(model, batch * (options.warm_up + options.steps))
        self.data = data.description
        sizes = batch, model["timesteps"], options.warm_up, options.steps
        job = Job(path, case.precision, *sizes, data.path, data.images, case.whole_epoch)
        return self._jobs.setdefault((more_samples, more_time), job)

    def _keep(self, new: Result) -> Result:
        """A later round's steps join those of the same contender."""
        for old in self.results:
            if (old.name, old.batch, old.timesteps) == (new.name, new.batch, new.timesteps):
                old.seconds += new.seconds
                old.note_peak(new.peak_bytes, new.peak_batch)
                old.card_bytes = max(old.card_bytes, new.card_bytes)
                return old
        self.results.append(new)
        return new

    def _attempt(self, name: str, run: Callable[[], Result]) -> Result | None:
        """One contender's failure does not cost the others' figures. It gets no second turn."""
        if name in self.failures:
            return None
        say(f"{self.name}: {name}")
        try:
            result = self._keep(run())
        except (ContenderError, OSError, subprocess.SubprocessError) as error:
            self.failures[name] = str(error)
            say(f"{self.name}: {name} FAILED: {error}")
            if isinstance(error, BudgetError) and self.case.peer_share:
                self._run_ours("min")
            return None
        say(f"{self.name}: {name}: {result.time:.4g} s, {result.peak_bytes // MIB} MiB")
        return result

    def _run_ours(self, budget: str | None, note: str = "", **larger: int) -> Result | None:
        def run() -> Result:
            result = measure_spikefit(self.options, self._job(**larger), budget)
            return dataclasses.replace(result, name=result.name + note)

        return self._attempt(spikefit_name(budget) + note, run)

    def _run_built_in(self) -> None:
        name = "spikefit, built-in neurons"

        def run() -> Result:
            job = dataclasses.replace(self._job(), model=find_model(self.case.model).resolve())
            result = measure_spikefit(self.options, job, self.case.budgets[0])
            return dataclasses.replace(result, name=name)

        self.built_in = self._attempt(name, run) or self.built_in

    def _run_peer(self, peer: str) -> Result:
        return measure_peer(self.options, self._job(), peer)

    def _share_of_peer(self, share: float) -> tuple[str, ...]:
        fastest = self.baseline
        if fastest is None or fastest.peak_batch != self.case.batch:
            self.failures["spikefit"] = "its budget needs a peer's memory at the full batch"
            return ()
        return (f"{int(fastest.peak_bytes * share) // MIB}MiB",)

    def _run_budgets(self) -> None:
        for index, budget in enumerate(self._budgets or ()):
            result = self._run_ours(budget)
            if index == 0:
                self.held_to_target = result or self.held_to_target

    def run_round(self) -> None:
        """spikefit goes first if it can: it checks the model, the data and the budgets."""
        self._run_budgets()
        if self.case.neuron:
            self._run_built_in()
        if self.case.scaling:
            budget = self.case.budgets[0]
            self._run_ours(budget, f", T times {SCALE}", more_time=SCALE)
            self._run_ours(budget, f", batch times {SCALE}", more_samples=SCALE)
            return
        if self._budgets is not None and not self.results:
            return
        for peer in self.case.peers or ():
            self._attempt(PEER_NAMES[peer], functools.partial(self._run_peer, peer))
        if self._budgets is None and self.case.peer_share:
            self._budgets = self._share_of_peer(self.case.peer_share)
            self._run_budgets()
