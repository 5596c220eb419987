"""Score a model on a text or on lm-eval's tasks, on one process or several."""

import sys
from collections.abc import Sequence
from typing import Any

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.provenance import SPLIT_TITLES
from rwkvtrain.config import cli, flags
from rwkvtrain.config.objectives import NEXT_TOKEN, OBJECTIVES
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import in_memory


def run(argv: Sequence[object] = (), /, **keywords: object) -> dict[str, Any]:
    """What --json prints. The flags come as a list, as keywords or both; keywords win."""
    words = cli.words_of(argv)
    keywords = in_memory.as_files(
        keywords, lambda given: flags.parse("evaluate", words, keywords=given).data
    )
    return evaluate(flags.parse("evaluate", words, keywords=keywords))


def evaluate(settings: Settings) -> dict[str, Any]:
    for name in ("task_dir", "num_fewshot", "apply_chat_template"):
        if getattr(settings, name) and not settings.tasks:
            raise UserError(f"--{name} is for --tasks. Name the tasks, or drop it.")
    if settings.data_file or settings.valid_file or settings.test_file or not settings.load_model:
        settings.check_answer_flags()  # otherwise its run may still bring a reward
    has_text = settings.test_file or settings.valid_file or settings.data_file
    if not (has_text or settings.tasks or settings.load_model):
        raise UserError(
            "No data. Pass --load_model with a run, for its own held-out data. For any model, add "
            "--data_file with a text file or wikitext-2:test, or --tasks with a benchmark."
        )
    for name in ("stride", "carry_state", "isolate_documents", "answers", "reward", "environment"):
        if getattr(settings, name) and settings.tasks and not has_text:
            raise UserError(f"--{name} is for --data_file, and changes no task. Drop it.")
    cli.announce(settings)

    from rwkvtrain.evaluation import measuring

    return measuring.evaluate(settings)


def _describe(result: dict[str, Any]) -> str:
    parts = [_describe_reward(result)] if "reward" in result else []
    parts += [_describe_text(result)] if "loss" in result else []
    parts += [_describe_tasks(result)] if "tasks" in result else []
    return "\n\n".join(parts)


def _describe_reward(result: dict[str, Any]) -> str:
    from rwkvtrain.evaluation import task_score

    protocol = result["protocol"]
    unit = "episode" if protocol["environment"] else "answer"
    how = f"greedy, with up to {protocol['max_new_tokens']:,} tokens in an answer"
    rows = {
        "reward": task_score.shown(result),
        f"{unit}s judged": f"{result['rewarded']:,} ({how})",
    }
    if "loss" not in result and (covered := _covered(protocol)):
        rows["data"] = covered
    return "\n".join(f"{name:23}{value}" for name, value in rows.items())


def _describe_tasks(result: dict[str, Any]) -> str:
    protocol = result["protocol"]["tasks"]
    table = [["task", "shots", "examples", "metric", "value", "std. error"]]
    for name, figures in result["tasks"].items():
        counts = protocol["n-samples"].get(name)
        examples = "{effective:,} of {original:,}".format(**counts) if counts else ""
        first = [name, str(protocol["n-shot"].get(name, "")), examples]
        for key, value in figures.items():
            metric, comma, filter_name = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                label = metric if filter_name == "none" else f"{metric} ({filter_name})"
                error = figures.get(f"{metric}_stderr,{filter_name}")
                shown = f"{value:.6g}" if isinstance(value, float) else str(value)
                table.append([*first, label, shown, f"{error:.3g}" if type(error) is float else ""])
                first = [""] * len(first)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return console.printable("\n".join(lines))


def _describe_text(result: dict[str, Any]) -> str:
    from rwkvtrain.evaluation import scoring

    protocol = result["protocol"]
    objective = OBJECTIVES[protocol.get("objective", NEXT_TOKEN)]
    rows = scoring.labelled(result, objective)
    shown = (
        ["objective", *list(objective.own_defaults)[:1]] if "objective" in protocol else ["stride"]
    )
    keys = [key for key in ("ctx_len", *shown, "precision") if protocol[key] is not None]
    how = ", ".join(f"{key} {protocol[key]}" for key in keys)
    if protocol["ctx_len"] is None:
        how = f"whole chats, {how}"
    if protocol["carry_state"]:
        how += ", carried state"
    if protocol["isolate_documents"]:
        how += ", each document by itself"
    if protocol["window_start"] == "bos":
        how += ", each window after BOS"
    if "exact_match" in result:
        rows["exact match"] = f"{result['exact_match']:.1%} of {result['answers']:,} answers"
    unit = f"{objective.unit}s"
    rows[f"{unit} scored"] = f"{result[unit]:,} ({how})"
    if result.get("cut") or result.get("dropped"):
        rows["not scored"] = (
            "{cut_tokens:,} tokens cut off {cut:,} of the examples; {dropped:,} dropped"
        ).format(**result)
    if covered := _covered(protocol):
        rows["data"] = covered
    rows["data hash, tokenizer"] = "{data_hash}, {tokenizer}".format(**protocol)
    if rates := result.get("firing_rates"):
        rows["firing rate"] = f"{rates['mean']:.2%}"
        for index, layer in enumerate(rates["layers"]):
            rows[f"  block {index}"] = "att {att:.2%}, ffn {ffn:.2%}".format(**layer)
    return "\n".join(f"{name:23}{value}" for name, value in rows.items())


def _covered(protocol: dict[str, Any]) -> str:
    """What the data is to the model's own run."""
    parts = []
    if split := protocol["run_split"]:
        parts.append(f"the run's {SPLIT_TITLES[split]} data")
    if protocol["trained_on"]:
        parts.append("not held out: the model was trained on some or all of it")
    return "; ".join(parts)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(lambda words: cli.report("evaluate", words, evaluate, _describe), argv)


if __name__ == "__main__":
    sys.exit(main())
