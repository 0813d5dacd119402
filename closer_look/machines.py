"""Envs on several machines. `common.Run` loads this when torchrun has started the process."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import cloudpickle
import numpy as np
import torch.distributed as dist

from common import WORKERS, Rollout, blame, require


def join(args: Any) -> type[Rollout]:
    """On rank 0, the rollout to train with. The other ranks step envs for it until it ends, and then exit."""
    with blame("cannot reach the other ranks", RuntimeError):
        dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    if dist.get_rank() == 0:
        return Ranks
    with ExitStack() as cleanup:
        cleanup.callback(dist.destroy_process_group)
        env_id, settings = broadcast(None)
        rollout = Rollout(cleanup, env_id, settings, own(range(settings.num_envs)), local(args.workers))
        while job := broadcast(None):
            gather(rollout.map(job))
    sys.exit()


class Ranks(Rollout):
    """Rank 0's rollout, whose `map` reaches the envs of every rank."""

    def __init__(self, cleanup: ExitStack, env_id: Any, args: Any, rows: Sequence[int], workers: int) -> None:
        cleanup.callback(dist.destroy_process_group)
        ranks = dist.get_world_size()
        require(len(rows) >= ranks, f"--num-envs is {len(rows)}, but each of the {ranks} ranks needs an env")
        broadcast((env_id, args))
        cleanup.push(self.dismiss)
        super().__init__(cleanup, env_id, args, own(rows), local(workers))

    def map(self, job: Callable[[Rollout], Any]) -> list:
        broadcast(job)
        return gather(super().map(job))

    def dismiss(self, error: Any, *_: Any) -> None:
        if not error:  # after an error, the others find the connection closed, and fail too
            broadcast(None)


def own(rows: Sequence[int]) -> list[int]:
    return np.array_split(rows, dist.get_world_size())[dist.get_rank()].tolist()


def local(workers: int) -> int:
    """By default, the ranks on one machine share its cores."""
    return max(WORKERS // int(os.environ["LOCAL_WORLD_SIZE"]), 1) if workers == WORKERS else workers


def broadcast(value: Any) -> Any:
    """Rank 0's `value`."""
    box = [cloudpickle.dumps(value)]
    with blame("lost a rank", RuntimeError):
        dist.broadcast_object_list(box, src=0)
    return cloudpickle.loads(box[0]) if dist.get_rank() else value


def gather(results: list) -> list:
    """On rank 0, the results of all ranks, in their order."""
    gathered: list = [[]] * dist.get_world_size()
    with blame("lost a rank", RuntimeError):
        dist.gather_object(results, gathered if dist.get_rank() == 0 else None)
    return [result for of_rank in gathered for result in of_rank]
