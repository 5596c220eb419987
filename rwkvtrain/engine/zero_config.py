"""Reconcile a DeepSpeed JSON, the launcher's options and our flags. No conflict passes silently."""

import copy
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rwkvtrain.base import console, files, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import flags
from rwkvtrain.config.flag_table import AUTO_BATCH
from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.config.settings import ALTERNATIVES, Settings
from rwkvtrain.engine import zero_json
from rwkvtrain.engine.zero_json import Json, lookup

_MIRRORED = {
    "train_batch_size": "global_batch",
    "train_micro_batch_size_per_gpu": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "gradient_clipping": "grad_clip",
    "optimizer.params.lr": "lr_init",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr_init",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
}
_LAUNCHER_SETTINGS = {
    "ACCELERATE_MIXED_PRECISION": "precision",
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "grad_accum",
    "ACCELERATE_GRADIENT_CLIPPING": "grad_clip",
}
_LAUNCHER_ZERO = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_optimization.stage",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "zero_optimization.offload_optimizer.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "zero_optimization.offload_param.device",
}
_AS_THE_LAUNCHER_SAYS: dict[object, str] = {"fp32": "no"}
SMALL_BUCKET = 1 << 20  # elements
_SECTIONS = {"fp16": ("fp16",), "bf16": ("bf16", "bfloat16")}
_COS_MIN_RATIO = "scheduler.params.cos_min_ratio"
_JSON_CURE = 'set the JSON\'s value to "auto"'
_PRECISION_CURE = (
    f"use --deepspeed zero2 or zero3 in its place, which take any precision, or {_JSON_CURE}"
)


class _External(NamedTuple):
    """A setting that is fixed outside the flags."""

    name: str
    text: str
    where: str
    launcher_option: str | None = None  # if it is not the JSON's

    def cure(self, wanted: object) -> str:
        if not (option := self.launcher_option):
            return _PRECISION_CURE if self.name == "precision" else _JSON_CURE
        return f"pass --{option} {_AS_THE_LAUNCHER_SAYS.get(wanted, wanted)} to `accelerate launch`"


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    largest_tensor: int
    width: int
    frozen: int = 0  # of the parameters


@dataclass(frozen=True)
class DeepSpeedConfig:
    """The DeepSpeed JSON, with the launcher's options in it. Without any, `json` is empty."""

    name: str = ""
    json: Json = field(default_factory=dict)

    @classmethod
    def read(cls, settings: Settings, on_cpu: bool) -> "DeepSpeedConfig":
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise UserError(
                "The launcher asks for FSDP, which is not supported. Use --deepspeed zero3."
            )
        launched = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        theirs = _from_launcher("ACCELERATE_DEEPSPEED_CONFIG_FILE") if launched else None
        names = [name for name in (settings.deepspeed, theirs) if name]
        if not names and not launched:
            return cls()
        paths = [files.find_config("--deepspeed", name, "deepspeed", ".json") for name in names]
        zero_json.import_deepspeed(on_cpu)
        found = [zero_json.read(path) for path in paths] or [
            {"zero_optimization": {"stage": "auto"}}
        ]
        if found[0] != found[-1]:
            raise UserError(
                f"--deepspeed names {names[0]}, but `accelerate launch` names {names[1]}. Keep one."
            )
        config = cls(names[0] if names else "", found[0])
        config._take_launcher_options()
        return config

    @property
    def zero_stage(self) -> int:
        stage = lookup(self.json, "zero_optimization.stage")
        return 2 if stage == "auto" else int(stage or 0)

    @property
    def offload(self) -> bool:
        return lookup(self.json, "zero_optimization.offload_optimizer.device") == "cpu"

    @property
    def grad_accum_dtype(self) -> str | None:
        """The type in which the JSON has ZeRO add up a step's gradients, if it names one."""
        dtype = lookup(self.json, "data_types.grad_accum_dtype")
        return None if dtype == "auto" else dtype

    @property
    def label(self) -> str:
        return self.name or "accelerate launch"

    def apply(self, settings: Settings, processes: int) -> Settings:
        """Take the values that the flags left open, and refuse those that contradict them."""
        origins: dict[str, str] = {}
        for external in self._external_settings():
            name, text, where, _ = external
            value = flags.convert(name, [text], where)
            rivals = next((group for group in ALTERNATIVES if name in group), (name,))
            settings = settings.without(settings.inherited.intersection(rivals))
            for rival in settings.settled.intersection(rivals):
                found = "auto" if _is_auto(settings, rival) else getattr(settings, rival)
                if found != "auto" and (rival, found) != (name, value):
                    other = origins.get(rival, f"--{rival}")
                    raise _conflict(
                        f"{where} is {text}", f"{other} is {found}", external.cure(found)
                    )
            if name not in settings.settled or _is_auto(settings, name):
                console.say(f"Taking --{name} {value} from {where}")
                settings, origins[name] = settings.with_overrides(**{name: value}), where
        for precision, key, enabled in self._precision_switches():
            if enabled is False and settings.precision == precision:
                raise _conflict(f"{key} in {self.label} is false", f"--precision is {precision}")
        if settings.optimizer == "muon":
            self._check_muon()
        return self._apply_global_batch(settings, processes)

    def with_lr_final(self, settings: Settings) -> Settings:
        """Once --lr_init is known, of which the JSON gives the last rate as a fraction."""
        if (ratio := lookup(self.json, _COS_MIN_RATIO)) in (None, "auto"):
            return settings
        lr_final, where = ratio * settings.lr_init, f"{_COS_MIN_RATIO} in {self.label}"
        is_typed = "lr_final" in settings.explicit - settings.inherited
        if is_typed and not math.isclose(settings.lr_final or 0.0, lr_final):
            raise _conflict(f"{where} is {ratio}", f"--lr_final is {settings.lr_final}")
        console.say(f"Taking --lr_final {lr_final:g} from {where}")
        return settings.with_overrides(lr_final=lr_final)

    def choose_precision(self, wanted: str, card: hardware.Capability | None) -> str:
        """A card without bf16 refuses it, with a cure for the place that asked for it."""
        asking = [x for x in self._external_settings() if (x.name, x.text) == ("precision", "bf16")]
        if not asking:
            precision = hardware.choose_precision(wanted, card)
            return self.allowed_precision(precision) if wanted == "auto" else precision
        preset = "zero3" if self.zero_stage == 3 else "zero2-offload" if self.offload else "zero2"
        cure = (
            f"Use --deepspeed {preset} in place of that JSON, or set its bf16.enabled and "
            'fp16.enabled to "auto"'
        )
        if asking[0].launcher_option:
            cure = "Pass --mixed_precision fp16 to `accelerate launch`"
        return hardware.choose_precision(wanted, card, f"{asking[0].where} asks for it. {cure}")

    def _check_muon(self) -> None:
        if self.zero_stage == 3:
            raise UserError(
                "--optimizer muon works on whole matrices, and ZeRO-3 splits every one of them. "
                "Use --deepspeed zero2, or leave DeepSpeed out for DDP."
            )
        for key in ("optimizer.type", "zero_force_ds_cpu_optimizer"):
            if lookup(self.json, key):
                raise UserError(
                    f"{key} in {self.label} asks for AdamW, but --optimizer is muon. Drop one."
                )

    def resolve(self, settings: EngineConfig, processes: int, size: ModelSize) -> Json:
        """The JSON for DeepSpeed. An "auto" that we do not fill in takes DeepSpeed's default."""
        config = copy.deepcopy(self.json)
        # Both have become settings: the run's own AdamW and schedule carry them out.
        config.pop("optimizer", None)
        config.pop("scheduler", None)
        config |= {
            "train_micro_batch_size_per_gpu": settings.batch_size,
            "gradient_accumulation_steps": settings.grad_accum,
            "train_batch_size": settings.examples_per_step(processes),
            "gradient_clipping": settings.grad_clip,
        }
        # torch's fused AdamW needs no build, unlike DeepSpeed's CPU optimizer.
        config.setdefault("zero_force_ds_cpu_optimizer", False)
        # Its throughput timer would wait for the card before and after every batch.
        config.setdefault("timers", {"throughput": {"enabled": False}})
        config["bf16"] = {"check_grad_overflow": True} | config.pop(
            "bfloat16", config.get("bf16", {})
        )
        for precision in _SECTIONS:
            config.setdefault(precision, {})["enabled"] = settings.precision == precision
        config["fp16"]["auto_cast"] = False  # the inputs are token ids
        if not self.grad_accum_dtype:
            dtype = default_grad_accum_dtype(settings, processes, self.zero_stage, self.offload)
            config["data_types"] = {"grad_accum_dtype": dtype}
        zero = config["zero_optimization"]
        zero["stage"] = self.zero_stage
        if self.zero_stage == 2:
            # Each shard goes only to its owner, for half an all-reduce's bytes.
            zero.setdefault("use_multi_rank_bucket_allreduce", False)
        bucket = automatic_bucket(size.parameters, size.largest_tensor)
        automatic = {
            # ZeRO allocates two whole buckets, however few gradients an adapter has.
            "reduce_bucket_size": min(bucket, max(size.parameters - size.frozen, SMALL_BUCKET)),
            "allgather_bucket_size": 6 * bucket,
            "stage3_prefetch_bucket_size": bucket,
            # DeepSpeed's defaults would keep a billion gathered weights in every process.
            "stage3_max_live_parameters": bucket,
            "stage3_max_reuse_distance": bucket // 2,
            "stage3_param_persistence_threshold": 10 * size.width,
        }
        zero |= {key: value for key, value in automatic.items() if zero.get(key) == "auto"}
        return zero_json.without_auto(config)

    def _external_settings(self) -> Iterator[_External]:
        for variable, name in _LAUNCHER_SETTINGS.items():
            if text := _from_launcher(variable):
                option = variable.removeprefix("ACCELERATE_").lower()
                # Accelerate's questionnaire writes an accumulation of 1 into every config.
                if (name, text) != ("grad_accum", "1"):
                    yield _External(name, text, f"accelerate launch's {option}", option)
        values = {key: (name, lookup(self.json, key)) for key, name in _MIRRORED.items()}
        if isinstance(betas := lookup(self.json, "optimizer.params.betas"), list):
            values |= {f"optimizer.params.betas[{i}]": (f"beta{i + 1}", betas[i]) for i in (0, 1)}
        if (kind := lookup(self.json, "scheduler.type")) not in (None, "auto"):
            values["scheduler.type"] = ("lr_schedule", zero_json.SCHEDULERS[kind])
        for precision, key, enabled in self._precision_switches():
            if enabled is True:
                values[key] = ("precision", precision)
        for key, (name, value) in values.items():
            if value not in (None, "auto"):
                yield _External(name, str(value), f"{key} in {self.label}")

    def _precision_switches(self) -> Iterator[tuple[str, str, Any]]:
        for precision, sections in _SECTIONS.items():
            for section in sections:
                yield precision, f"{section}.enabled", lookup(self.json, f"{section}.enabled")

    def allowed_precision(self, preferred: str) -> str:
        """For `--precision auto`: the hardware's best, unless the JSON switches that off."""
        switches = {name: on for name, _, on in self._precision_switches() if on is not None}
        if switches.get(preferred) is not False:
            return preferred
        return "fp16" if switches.get("fp16") == "auto" else "fp32"

    def _apply_global_batch(self, settings: Settings, processes: int) -> Settings:
        if not (global_batch := settings.global_batch) or settings.batch_size == AUTO_BATCH:
            return settings
        if "batch_size" not in settings.settled:
            size = max(1, global_batch // (processes * settings.grad_accum))
            settings = settings.with_overrides(batch_size=size)
        if "grad_accum" not in settings.settled:
            grad_accum = max(1, global_batch // (processes * settings.batch_size))
            settings = settings.with_overrides(grad_accum=grad_accum)
        if (made := settings.examples_per_step(processes)) == global_batch:
            return settings
        ours = f"--batch_size {settings.batch_size} x --grad_accum {settings.grad_accum}"
        ours += f" x {console.count(processes, 'process', 'processes')} makes {made}"
        if self.json.get("train_batch_size", "auto") != "auto":
            raise _conflict(f"train_batch_size in {self.label} is {global_batch}", ours)
        raise UserError(f"--global_batch is {global_batch}, but {ours}. Change one of them.")

    def _take_launcher_options(self) -> None:
        for variable, key in _LAUNCHER_ZERO.items():
            if text := _from_launcher(variable):
                if (found := lookup(self.json, key)) not in (None, "auto") and str(found) != text:
                    raise _conflict(
                        f"{key} in {self.label} is {found}", f"the launcher's is {text}"
                    )
                *sections, last = key.split(".")
                node = self.json
                for section in sections:
                    node = node.setdefault(section, {})
                node[last] = int(text) if text.isdecimal() else text
        zero_json.check(self.json, self.label)


def automatic_bucket(parameters: int, largest_tensor: int) -> int:
    return min(max(largest_tensor, parameters // 6), 200_000_000)


def default_grad_accum_dtype(
    settings: EngineConfig, processes: int, stage: int, offload: bool
) -> str:
    """The type in which to add up a step's gradients; a 16-bit sum rounds at every batch.

    fp32 is chosen where it costs a card little. Under ZeRO-1 it would double the whole gradient,
    and under ZeRO-2's offload it would bring the sum from the host back to the card.
    """
    # While --batch_size auto searches, only the global batch tells that there will be several.
    several_batches = (
        settings.grad_accum > 1 or (settings.global_batch or 0) > settings.batch_size * processes
    )
    affordable = stage == 3 or (stage == 2 and not offload)
    return "fp32" if several_batches and affordable else settings.precision


def _is_auto(settings: Settings, name: str) -> bool:
    return getattr(settings, name) == (AUTO_BATCH if name == "batch_size" else "auto")


def _from_launcher(variable: str) -> str | None:
    text = os.environ.get(variable, "")
    return None if text.lower() in ("", "no", "none", "auto") else text


def _conflict(first: str, second: str, cure: str = _JSON_CURE) -> UserError:
    return UserError(f"{first}, but {second}. Make them agree: {cure}.")
