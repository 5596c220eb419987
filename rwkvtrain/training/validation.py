"""Score the held-out data during a run, and keep track of the best model."""

import dataclasses
import math

import torch

from rwkvtrain.base import checksums, console, run_record
from rwkvtrain.data import loading
from rwkvtrain.data.examples import Examples
from rwkvtrain.data.packing import usual_length
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.evaluation import firing_rates, scoring, task_score
from rwkvtrain.evaluation.firing_rates import SpikeCounter
from rwkvtrain.evaluation.scoring import Score, Scorer
from rwkvtrain.training.checkpoint import Checkpoint
from rwkvtrain.training.judging import Judge
from rwkvtrain.training.metrics import LossFigures
from rwkvtrain.training.samples import Samples
from rwkvtrain.training.state import RunState

# By split: the bytes and the words of the text that a score covers.
TextBytes = dict[str, tuple[int | None, int | None]]


def text_bytes(data: TrainingData, tokenizer: Tokenizer, eval_windows: int | None) -> TextBytes:
    """Chat data has no size, nor has a validation that takes only some windows."""
    scored = {"test": data.test_subset}
    if data.valid and len(data.valid) <= (eval_windows or math.inf):
        scored["valid"] = data.valid_subsets.get("")
    return {
        split: loading.scored_text_size(part, tokenizer) for split, part in scored.items() if part
    }


class Validator:
    def __init__(
        self,
        run: RunState,
        data: TrainingData,
        sizes: TextBytes,
        scorer: Scorer,
        samples: Samples | None,
        judge: Judge | None,
    ) -> None:
        self.data = data
        self.scorer = scorer
        self.last_step: int | None = None  # at which this launch has validated
        self._run = run
        self._text_bytes = sizes
        self._samples = samples
        self._judge = judge

    def is_due(self) -> bool:
        step, every = self._run.progress.step, self._run.settings.eval_every
        if every is None:
            return self._run.schedule.ends_epoch(step)
        return bool(every) and step % every == 0

    def validate(self) -> None:
        """Score the validation data, answer the sample prompts, and tell the callbacks."""
        run = self._run
        self.score_validation()
        if self._samples:
            self._samples.write(run.progress, run.folder.samples)
        if self.data.valid:
            scores = run.provenance.after if run.progress.step else run.provenance.before
            line = run.reporter.line(run_record.scores_in(scores, "valid"))
            run.callbacks.call("on_evaluate", line)

    def score_validation(self) -> None:
        progress = self._run.progress
        self.last_step = progress.step
        if not self.data.valid:
            return
        self._score("valid", self.data.valid, self._run.settings.eval_windows)
        provenance = self._run.provenance
        scores = provenance.after if progress.step else provenance.before
        progress.note_validation(scores)
        has_no_finite_loss = "valid_loss" in scores and progress.valid_loss is None
        if has_no_finite_loss and progress.step < self._run.schedule.steps:
            console.warn(f"The validation loss at step {progress.step} is NaN or infinite.")

    def rescore_the_best(self) -> None:
        """After a resume with another reward or mended code, so that it can still be the result."""
        run, saved = self._run, self._run.resume_from
        if not (saved and self._judge and self.data.valid) or run.progress.best_step:
            return
        step, before = saved.progress.best_step, saved.provenance.scored_on("valid")
        is_same_data = before[:-1] == run.provenance.scored_on("valid")[:-1]
        if not (step and is_same_data) or checksums.find_damage(run.folder.checkpoint(step)):
            return
        best, views = Checkpoint.read(run.folder.checkpoint(step)), run.engine.parameter_views
        run.engine.load_weights(best.weights(views))
        try:
            with self.scorer.around_batch():
                rewards = self._judge.figures(self.data.valid, run.settings.eval_windows, None)
        finally:
            run.engine.load_weights(saved.weights(views))
        earlier = saved.progress.best_scores or best.provenance.after
        scores = {key: x for key, x in earlier.items() if not key.startswith("valid_reward")}
        run.progress.note_best(step, scores | {f"valid_{key}": x for key, x in rewards.items()})
        console.say(f"The best so far, of step {step}, now scores {task_score.shown(rewards)}")

    def lacks_its_reward(self) -> bool:
        """Whether this step's validation was broken off, or had another reward."""
        is_wanted = self._judge and self.data.valid and self.is_due()
        return bool(is_wanted) and "valid_reward" not in self._run.provenance.after

    def score_test(self) -> Score | None:
        return self._score("test", self.data.test) if self.data.test else None

    def _score(
        self, split: str, examples: Examples, max_examples: int | None = None
    ) -> Score | None:
        """Record all figures of that split. Returns those of the loss, if it has any."""
        run, rewards = self._run, {}
        if self._judge:
            samples = run.folder.samples if split == "valid" else None
            with self.scorer.around_batch():
                rewards = self._judge.figures(examples, max_examples, samples)
        score, figures = None, LossFigures()
        if not run.settings.declaration.learns_from_rewards:
            score, figures = self._loss(split, examples, max_examples)
        if run.engine.train_module.captured:
            # Scoring cannot use the graphs' pool, and its blocks are too small for the update.
            torch.cuda.empty_cache()
        scores = run.reporter.score(split, score, figures, rewards)
        (run.provenance.after if run.progress.step else run.provenance.before).update(scores)
        return score

    def _loss(
        self, split: str, examples: Examples, max_examples: int | None
    ) -> tuple[Score, LossFigures]:
        """The sources of a mixture are scored one by one, and share `max_examples` evenly."""
        model = self._run.engine.objective.model
        sources = self.data.valid_by_source if split == "valid" else {}
        max_each = max_examples and max(1, max_examples // max(1, len(sources)))
        with SpikeCounter(model) as spikes:
            each = {
                name: self._scorer_for(own).score(own, f"Scoring {name}", spikes, max_each)
                for name, own in (sources or {split: examples}).items()
            }
        others: dict[str, float] = {}
        if model.spec.spiking:
            rates = self.scorer.firing_rates(spikes)
            is_test = split == "test"
            others = {"firing_rate": rates["mean"]} if is_test else firing_rates.as_scores(rates)
        score, by_source = scoring.total([*each.values()]), each if sources else {}
        size, words = self._text_bytes.get(split, (None, None))
        if words and split == "test" and (key := self._run.settings.declaration.nll_key):
            others["word_ppl"] = scoring.perplexity(score.sum_of(key) / words) or math.inf
        return score, LossFigures(size, by_source, others)

    def _scorer_for(self, examples: Examples) -> Scorer:
        if self.scorer.packer:
            return self.scorer
        # The memory was planned for training's examples, which may be shorter.
        size = self.scorer.batch_size
        length = usual_length(examples)
        fitting = size * (self.scorer.usual_length or length) // length
        size = max(1, min(size, fitting))
        return dataclasses.replace(self.scorer, batch_size=size, usual_length=length)
