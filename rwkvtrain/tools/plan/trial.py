"""The forecast for this machine, from a few real steps. Nothing is written to --proj_dir."""

import os
import resource
import sys
import time

import psutil
import torch

from rwkvtrain.base import console, files, hardware
from rwkvtrain.config.flags import Arguments
from rwkvtrain.data.examples import longest_sequence
from rwkvtrain.data.packing import Packer, usual_length
from rwkvtrain.engine.base import Engine
from rwkvtrain.engine.first_weights import FirstWeights
from rwkvtrain.engine.rendezvous import Rendezvous, World
from rwkvtrain.engine.source import StepSource
from rwkvtrain.engine.start import start_engine
from rwkvtrain.ops import cpu_runtime
from rwkvtrain.planning import out_of_memory
from rwkvtrain.planning.forecast import Forecast, Timing, Trial
from rwkvtrain.training import batch_setup, job, judging
from rwkvtrain.training.checkpoint import Checkpoint

TIMED_SECONDS = 8.0
_EXIT_SECONDS = 1.0


def forecast(arguments: Arguments, resume_from: Checkpoint | None) -> tuple[Forecast, Trial | None]:
    """There is no trial of a run that would get a CPU process killed for memory."""
    settings, world = arguments.settings, World.from_environment()
    with Rendezvous(world, settings.timeout) as rendezvous:
        prepared = job.prepare(arguments, resume_from, rendezvous, training=False)
        safe = prepared.forecast.costs.fits or prepared.device.type == "cuda"
        if not all(rendezvous.all_gather("trial", safe)):
            return prepared.forecast, None
        return prepared.forecast, _trial(prepared, rendezvous)


def _trial(prepared: job.Job, rendezvous: Rendezvous) -> Trial:
    settings, objective, world = prepared.settings, prepared.objective, rendezvous.world
    with (
        out_of_memory.memory_explained(settings.plan),
        start_engine(
            objective, settings.engine, prepared.ds_config, world, prepared.device
        ) as engine,
    ):
        packer = batch_setup.verified_packer(prepared, engine)
        player = judging.player_for(prepared, engine)
        first_weights = FirstWeights(engine, None) if settings.kl_weight else None
        parts = prepared, engine, packer, player, rendezvous, first_weights
        with batch_setup.step_source(*parts) as source:
            batch_setup.widen_for_first_step(prepared, engine, source)
            batch_setup.capture_graphs(prepared, engine, packer)
            with cpu_runtime.tuned(prepared.backend):
                return _time_steps(prepared, engine, source, packer)


def _time_steps(
    prepared: job.Job, engine: Engine, source: StepSource, packer: Packer | None
) -> Trial:
    schedule, times = prepared.schedule, list[float]()
    # The run will find the kernels and tokens that were built just now.
    first = psutil.Process(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None)
    start = time.time() - first.create_time() - sum(files.BUILD_SECONDS)

    def vote_to_stop() -> dict[str, bool]:
        """All processes must stop together. The step under way counts like the one before."""
        if not times:
            return {"enough": False}
        spent = sum(times[1:]) + times[-1]
        return {"enough": spent >= TIMED_SECONDS or len(times) >= schedule.steps}

    console.say("Timing two steps or more. With --gpus, a plan is made on paper and takes none.")
    over: list[str] = []
    while not over:
        began = time.perf_counter()
        data = source.take(len(times) * schedule.global_batch)
        # A learning rate of zero costs the same, and cannot diverge.
        over = engine.train_step(data, 0.0, vote_to_stop).votes
        times.append(time.perf_counter() - began)
    step, batch_seconds = sum(times[1:]) / len(times[1:]), []
    if examples := prepared.data.valid or prepared.data.test:
        indices = range(prepared.settings.batch_size)
        chosen = [examples.example(index % len(examples)) for index in indices]
        usual = usual_length(examples)  # a long chat is never scored beside others
        chosen = [example for example in chosen if longest_sequence(example) <= usual]
        batch = prepared.objective.collate(chosen, packer.shape_for(chosen) if packer else None)
        for _ in range(3):
            began = time.perf_counter()
            engine.eval_step(batch).tolist()
            batch_seconds.append(time.perf_counter() - began)
    start += max(0.0, times[0] - step) + _EXIT_SECONDS
    timing = Timing(step, min(batch_seconds, default=0.0), start)
    return Trial(timing, len(times) - 1, _peak_bytes(prepared.device))


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    hardware.finish(device)
    free, total = torch.cuda.mem_get_info(device)
    outside_torch = total - free - torch.cuda.memory_reserved(device)
    return torch.cuda.max_memory_reserved(device) + outside_torch
