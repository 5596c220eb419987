"""The tables of results: one with a row for each group of seeds, and one for evaluations.

A column holds one kind of figure. Runs whose figures mean something else get a column of their own.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rwkvtrain.config.objectives import METRICS
from rwkvtrain.tools.report import groups as grouping
from rwkvtrain.tools.report import published, results, rewards
from rwkvtrain.tools.report.evaluations import Evaluation
from rwkvtrain.tools.report.groups import Group, Spread
from rwkvtrain.tools.report.history import Run

_MAX_SETTINGS = 4
_SHOWN_BY_THE_MODEL = {"model_type", "load_model", "n_layer", "n_embd", "spike_embedding"}
_HEADLINES = [metric for metric in METRICS.values() if metric.is_headline]
_SPLITS = {"train": "Train", "valid": "Valid.", "test": "Test"}
_BEST, _VALID, _VALID_PPL = "Best valid. loss", "Valid. loss", "Valid. perplexity"


class _Figure(NamedTuple):
    title: str
    split: str
    measure: str
    is_result: bool = True  # whether runs may be ranked by it


# Of those that all runs have, the last is the result.
_FIGURES = (
    _Figure("Train loss", "train", "loss"),
    _Figure(_BEST, "valid", "loss", is_result=False),
    _Figure(_VALID, "valid", "loss"),
    _Figure(_VALID_PPL, "valid", "ppl"),
    _Figure("Valid. bits/byte", "valid", "bits_per_byte"),
    *(_Figure(f"Valid. {x.title}", "valid", x.key) for x in _HEADLINES),
    _Figure("Valid. firing rate", "valid", "firing_rate", is_result=False),
    _Figure("Test loss", "test", "loss"),
    _Figure("Test perplexity", "test", "ppl"),
    _Figure("Test perplexity/word", "test", "word_ppl", is_result=False),
    _Figure("Test bits/byte", "test", "bits_per_byte"),
    *(_Figure(f"Test {x.title}", "test", x.key) for x in _HEADLINES),
    _Figure("Test firing rate", "test", "firing_rate", is_result=False),
)


@dataclass(frozen=True)
class Table:
    labels: dict[str, list[str]]  # by title, each row's text
    figures: dict[str, list[Spread | None]]
    quoted: dict[str, list[str]] = field(default_factory=dict)  # others' figures, after ours
    notes: list[str] = field(default_factory=list)
    result: str | None = None  # the title of the most telling figure that every row has

    def rows(self) -> list[list[str]]:
        """The titles first."""
        figures = {title: [*map(_cell, column)] for title, column in self.figures.items()}
        columns = self.labels | figures | self.quoted
        return [[*columns], *map(list, zip(*columns.values(), strict=True))]


def of(groups: list[Group]) -> Table:
    runs = [run for group in groups for run in group.runs]
    is_mixed = results.mixes_objectives(runs)
    columns, rewarded_result = _reward_columns(groups)
    result = None
    for figure in _shown_figures(groups):
        for row, group in enumerate(groups):
            if spread := group.spread(_reader(figure)):
                scope = results.scope(group.runs[0], figure.split, figure.measure, is_mixed)
                column = columns.setdefault(figure.title + scope, [None] * len(groups))
                column[row] = spread
                if figure.is_result and all(column):
                    result = figure.title + scope
    tested = [(x.settings.get("model_type", ""), x.settings.get("test_file", "")) for x in groups]
    quoted, sources = _quoted(tested)
    notes = _notes(groups, columns) + sources
    return Table(_labels(groups), columns, quoted, notes, rewarded_result or result)


def _reward_columns(groups: list[Group]) -> tuple[dict[str, list[Spread | None]], str | None]:
    """They lead the table. With them comes the title of the last score that every row has."""
    columns: dict[str, list[Spread | None]] = {}
    result = None
    for split in ("train", "valid", "test"):
        for row, group in enumerate(groups):
            scope = rewards.scope(group.runs[0], split)
            for title, spread in _rewards_of(group, split).items():
                if spread:
                    column = columns.setdefault(title + scope, [None] * len(groups))
                    column[row] = spread
                    if title == f"{_SPLITS[split]} reward" and all(column):
                        result = title + scope
    return columns, result


def _rewards_of(group: Group, split: str) -> dict[str, Spread | None]:
    """By title."""
    name = _SPLITS[split]
    if split == "train":
        return {f"{name} reward": group.spread(results.train_reward)}

    def final(key: str) -> Spread | None:
        return group.spread(lambda run: rewards.after(run, split).get(key))

    titles = {rewards.ERROR: "reward's std. error"}
    keys = rewards.keys_of(group.runs[0], split)
    found = {f"{name} {titles.get(key, key)}": final(key) for key in keys}
    best = group.spread(lambda run: rewards.best(run).get(rewards.REWARD))
    if split == "valid" and best != final(rewards.REWARD):
        found["Best valid. reward"] = best
    return found


def of_evaluations(found: list[Evaluation]) -> Table:
    labels = {
        "Evaluation": [x.name for x in found],
        "Model": [x.model_type for x in found],
        "Data": [x.data for x in found],
        "Protocol": [x.protocol for x in found],
    }
    columns = {
        title: [Spread(x.figures[title], None) if title in x.figures else None for x in found]
        for title in dict.fromkeys(title for x in found for title in x.figures)
    }
    quoted, sources = _quoted([(x.model_type, x.data) for x in found])
    return Table(labels, columns, quoted, sources)


def _reader(figure: _Figure) -> Callable[[Run], float | None]:
    if figure.split == "train":
        return results.train_loss
    if figure.title == _BEST:
        return lambda run: results.best_validation(run)[0]
    return functools.partial(results.final_score, figure.split, figure.measure)


def _shown_figures(groups: list[Group]) -> list[_Figure]:
    """Without those that would only repeat another."""
    each = {x.title: [group.spread(_reader(x)) for group in groups] for x in _FIGURES}
    repeated = {_BEST} if each[_BEST] == each[_VALID] else set()
    if not any("valid_teacher_ppl" in run.series for group in groups for run in group.runs):
        repeated.add(_VALID_PPL)  # without a teacher, the loss says the same
    if [*map(bool, each["Valid. firing rate"])] == [*map(bool, each["Test firing rate"])]:
        repeated.add("Valid. firing rate")
    return [figure for figure in _FIGURES if figure.title not in repeated]


def _labels(groups: list[Group]) -> dict[str, list[str]]:
    labels = {"Run": [group.name for group in groups]}
    if len({*(models := [group.runs[0].model for group in groups])}) > 1:
        labels["Model"] = models
    differing = grouping.differing_settings(groups)
    shown = [name for name in differing if not ("Model" in labels and name in _SHOWN_BY_THE_MODEL)]
    if len(shown) > _MAX_SETTINGS:
        shown = [name for name in shown if name == "test_file"]
    labels |= {name: differing[name] for name in shown}
    if any(len(group.runs) > 1 for group in groups):
        labels["Seeds"] = [str(len(group.runs)) for group in groups]
    if any(run.final_step not in (None, run.steps) for group in groups for run in group.runs):
        labels["Final step"] = [*map(_final_steps, groups)]
    return labels


def _final_steps(group: Group) -> str:
    steps = sorted({run.final_step for run in group.runs if run.final_step is not None})
    return " to ".join(f"{step:,}" for step in steps[:1] + steps[1:][-1:])


def _notes(groups: list[Group], columns: dict[str, list[Spread | None]]) -> list[str]:
    notes = []
    if "Test perplexity/word" in columns:
        notes.append("Losses are in nats. Test perplexity is per token.")
    runs = [run for group in groups for run in group.runs]
    if any(run.tasks for run in runs):
        notes.append("The tasks differ in their rewards, limits or data, so each has its columns.")
    if grouping.may_differ_in_unit(groups) and not all(run.learns_from_rewards for run in runs):
        notes.append(
            "The runs' tokens differ. Losses and perplexities compare only where the data and the "
            "tokenizer are the same."
        )
    if kept := [group.name for group in groups if any(run.may_overlap for run in group.runs)]:
        notes.append(f"What was scored may also have been trained on in: {', '.join(kept)}.")
    return notes


def _quoted(tested: Sequence[tuple[str, str]]) -> tuple[dict[str, list[str]], list[str]]:
    """For each row's family and test data: the column of published figures, and its footnotes."""
    found = [published.find(*row) for row in tested]
    protocols = list(dict.fromkeys(x.protocol for x in found if x))
    column = [f"{x.figure} ({protocols.index(x.protocol) + 1})" if x else "" for x in found]
    notes = [f"({number}) {text}" for number, text in enumerate(protocols, 1)]
    return {"Published": column} if notes else {}, notes


def _cell(spread: Spread | None) -> str:
    if spread is None:
        return ""
    form = ".4f" if abs(spread.mean) < 10 else ".2f" if abs(spread.mean) < 1e6 else ".3g"
    return " ± ".join(format(number, form) for number in spread if number is not None)
