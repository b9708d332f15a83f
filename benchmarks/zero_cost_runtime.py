"""Workers whose generation, training and weight transfer take no time, for measuring the driver's overhead."""

from collections.abc import AsyncGenerator
from typing import Any, override

import numpy as np

from grpojob.rollout.engines.base import EngineInfo, ParamMeta, TokenDelta
from grpojob.rollout.types import GenerationRequest
from grpojob.rollout.worker import RolloutWorker
from grpojob.trainer.stats import UpdateStats
from grpojob.types import Trajectory
from grpojob.weight_sync.sender import WeightSyncTrainerWorker


class _ZeroCostEngine:
    """Completes each request with a slice of a fixed token sequence, and ignores weight updates."""

    def __init__(self) -> None:
        self._tokens = np.random.default_rng(0).integers(100, 49000, 1 << 20).tolist()

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[TokenDelta]:
        length = request.sampling.max_new_tokens
        start = request.seed % (len(self._tokens) - length)
        yield TokenDelta(self._tokens[start : start + 1], [-1.0])
        yield TokenDelta(self._tokens[start + 1 : start + length], [-1.0] * (length - 1))

    async def _ignore_call(self, *_: Any) -> None:
        return

    pause = init_weight_sync_group = begin_update = receive_weights = finish_update = _ignore_call


class ZeroCostRolloutWorker(RolloutWorker):
    """A rollout worker that loads no model."""

    _engine: Any

    @override
    async def start(self, *_: Any, **__: Any) -> EngineInfo:
        self._engine = _ZeroCostEngine()
        return EngineInfo()


class ZeroCostTrainerWorker(WeightSyncTrainerWorker):
    """A trainer rank that builds each step's micro-batches, and neither computes gradients nor sends weights."""

    @override
    async def init_weight_sync_group(self, *_: Any, **__: Any) -> None:
        return

    @override
    async def stage_bucket(self, bucket: list[ParamMeta], is_probe: bool) -> None:
        return

    @override
    async def broadcast_bucket(self) -> None:
        return

    @override
    def _run_step(self, trajectories: list[Trajectory]) -> UpdateStats:
        token_count = self._trainer.build_step_batch(trajectories).token_count
        self._trainer.version += 1
        return UpdateStats(trained_tokens=token_count)
