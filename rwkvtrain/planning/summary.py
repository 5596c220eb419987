"""A forecast as a record for --json, and as text in a long and a short form."""

import math
from typing import Any

from rwkvtrain.base import console
from rwkvtrain.planning import advice
from rwkvtrain.planning.forecast import Forecast, Trial

_CURVE_POINTS = 6

_EXACT_PARTS = ("weights", "gradients", "optimizer", "teacher")


def record(forecast: Forecast, trial: Trial | None) -> dict[str, Any]:
    settings, schedule, cluster = forecast.settings, forecast.schedule, forecast.costs.cluster
    memory, span = forecast.costs.memory(), forecast.seconds_range()
    step = math.sqrt(math.prod(timing.step for timing in forecast.timings()))
    if trial:
        span, step = (forecast.seconds(trial.timing),) * 2, trial.timing.step
        memory = _within(memory, trial.peak_bytes)
    pieces, better = advice.review(forecast)
    cures = {name: value for piece in pieces for name, value in piece.cure.items()}
    pieces += [] if settings.gpus else advice.disk_advice(forecast)
    steps = {max(1, round(schedule.steps * n / (_CURVE_POINTS - 1))) for n in range(_CURVE_POINTS)}
    steps.add(
        max(1, min(schedule.steps, math.ceil(schedule.warmup_examples / schedule.global_batch)))
    )
    return {
        "steps": schedule.steps,
        "tokens": schedule.tokens,
        "passes": schedule.passes,
        "sources": [
            {
                "name": source.name,
                "share": source.probability,
                "passes": forecast.passes_over(source),
            }
            for source in forecast.data.sources
        ],
        "packing": forecast.costs.layout.packer is not None,
        "padding": forecast.padding,
        "seconds": math.sqrt(span[0] * span[1]),
        "memory_bytes": sum(memory.values()),
        "estimate": trial is None,
        "timed_steps": trial.steps if trial else 0,
        "steps_done": forecast.resume_point.step,
        "seconds_range": list(span),
        "tokens_per_s": schedule.global_batch * schedule.tokens_per_example / step,
        "memory_parts": memory,
        "memory_available_bytes": cluster.card.memory,
        "checkpoint_bytes": forecast.checkpoint_bytes,
        "disk_bytes": forecast.disk_bytes,
        "lr_curve": [
            [at, schedule.lr(at)] for at in sorted(steps) if at > forecast.resume_point.step
        ],
        "hardware": cluster.card.name,
        "processes": cluster.processes,
        "zero_stage": cluster.zero_stage,
        **{
            key: getattr(settings, key)
            for key in ("precision", "batch_size", "grad_accum", "ctx_len")
        },
        "whole_chats": bool(settings.whole_chats and forecast.data.longest_chat),
        "longest_example": forecast.costs.layout.longest,
        "cuts": forecast.data.cuts,
        "warnings": [str(piece) for piece in pieces],
        "better": advice.as_flags(cures) or None,
        "better_seconds_range": list(better.seconds_range()) if cures and not trial else None,
    }


def _within(parts: dict[str, int], peak: int) -> dict[str, int]:
    """The runtime gets what the tensors leave of the measured peak.

    The model's own parts are exact. Only those that are estimated can have been too large.
    """
    exact = {name: parts[name] for name in _EXACT_PARTS if name in parts}
    estimated = {name: parts[name] for name in parts if name not in (*exact, "runtime")}
    left = max(0, peak - sum(exact.values()))
    factor = min(1.0, left / sum(estimated.values()))
    estimated = {name: int(size * factor) for name, size in estimated.items()}
    return exact | estimated | {"runtime": left - sum(estimated.values())}


def long_form(plan: dict[str, Any]) -> str:
    engine = f"ZeRO-{plan['zero_stage']}" if plan["zero_stage"] else "no ZeRO"
    batch = "{batch_size} per process x {grad_accum} accumulated x {processes}".format(**plan)
    if plan["estimate"]:
        time = f"{_span(plan['seconds_range'])}; an estimate on paper, not a measurement"
    else:
        time = f"{console.duration(plan['seconds'])}, from {plan['timed_steps']:,} timed steps"
    memory = (
        f"{console.size(plan['memory_bytes'])} of {console.size(plan['memory_available_bytes'])}"
    )
    examples = f"windows of {plan['ctx_len']:,}"
    if plan["whole_chats"]:
        examples = f"examples of up to {plan['longest_example']:,}"
    done = f"; {plan['steps_done']:,} are done" if plan["steps_done"] else ""
    speed = float(format(plan["tokens_per_s"], ".2g"))
    curve = [f"{lr:.2e} at step {step:,}" for step, lr in plan["lr_curve"]]
    if len({lr for _, lr in plan["lr_curve"]}) == 1:
        curve = [f"{plan['lr_curve'][0][1]:.2e} throughout"]
    rows = [
        ("hardware", f"{plan['processes']} x {plan['hardware']}, {plan['precision']}, {engine}"),
        ("steps", f"{plan['steps']:,} ({batch} {examples} tokens){done}"),
        ("tokens", f"{plan['tokens']:,}"),
        ("passes", f"{plan['passes']:,.2f} over the data"),
        *(("", _source_line(source)) for source in plan["sources"]),
        *([("padding", f"{plan['padding']:.1%} of the positions")] if plan["padding"] else []),
        *(("" if index else "learning rate", point) for index, point in enumerate(curve)),
        ("memory", f"{memory} per device, {'estimated' if plan['estimate'] else 'measured'}"),
        *((f"  {name}", console.size(size)) for name, size in plan["memory_parts"].items()),
        ("disk", f"up to {console.size(plan['disk_bytes'])}"),
        ("  checkpoint", console.size(plan["checkpoint_bytes"])),
        ("speed", f"about {speed:,.0f} tokens/s"),
        ("time", time),
    ]
    lines = ["", *(f"{name:15}{value}" for name, value in rows)]
    if plan["warnings"]:
        lines += ["", *(f"warning: {text}" for text in plan["warnings"])]
    if span := plan["better_seconds_range"]:
        lines += ["", f"Better: {plan['better']}. Estimated time: {_span(span)}."]
    return "\n".join(lines)


def announce(forecast: Forecast) -> None:
    """The short form, before a run's first step."""
    plan, schedule = record(forecast, None), forecast.schedule
    rows = "examples of up to" if forecast.costs.layout.is_variable_length else "windows x"
    kind = forecast.settings.declaration.examples
    if kind.sequences > 1:
        rows = f"{kind.name} of up to {kind.sequences} x"
    if forecast.settings.declaration.learns_from_rewards:
        rows = f"prompts x {forecast.settings.rollouts_per_example} rollouts of up to"
    length = plan["longest_example"] if plan["whole_chats"] else plan["ctx_len"]
    console.say(
        f"Run: {console.count(plan['steps'], 'step')} of {schedule.global_batch} {rows} "
        f"{length}; {plan['tokens']:,} tokens; {plan['passes']:.2f} passes over the data"
    )
    for source in plan["sources"]:
        console.say(f"  {_source_line(source)}")
    if (stats := forecast.data.length_stats) and stats.alone_above:
        console.say(f"  Each chat of over {stats.alone_above:,} tokens gets a batch of its own")
    if plan["padding"] and not plan["packing"]:
        console.say(f"  About {plan['padding']:.1%} of the positions are padding")
    time = _span(plan["seconds_range"])
    if forecast.settings.declaration.learns_from_rewards:
        time += " if every answer is of the longest"
    if forecast.data.reward_fingerprint and forecast.data.valid_examples:
        time += ", plus the answers to the validation's prompts"
    if forecast.settings.sample_file:  # whose answers' lengths nobody knows yet
        time += ", plus the answers to --sample_file"
    console.say(
        f"Estimate: {time}; {console.size(plan['memory_bytes'])} of memory per process; "
        f"up to {console.size(plan['disk_bytes'])} on disk"
    )
    for warning in plan["warnings"]:
        console.warn(warning)


def _source_line(source: dict[str, Any]) -> str:
    return "{passes:,.2f} passes over {name}, which gives {share:.1%} of the examples".format(
        **source
    )


def _span(seconds: list[float]) -> str:
    return " to ".join(dict.fromkeys(console.duration(max(1.0, value)) for value in seconds))
