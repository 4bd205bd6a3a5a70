"""Fit a linear model to a topic with DDP. Kill it at any time, and run it again on any ranks.

headrace load flights flights.csv.zip
torchrun --nproc-per-node 2 examples/train_ddp.py flights \
    --features dep_delay distance --target arr_delay
"""

import argparse
import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import headrace

CHECKPOINT_EVERY = 50


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topic")
    parser.add_argument("--broker", default="localhost:9092")
    parser.add_argument("--features", nargs="+", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--noise", type=float, default=0.01, help="added to each feature")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--audit", type=Path, help="a folder for each rank's targets, by step")
    return parser.parse_args()


def save(checkpoint: dict[str, Any], path: Path) -> None:
    draft = path.with_suffix(".new")
    torch.save(checkpoint, draft)
    draft.replace(path)


def augment(arguments: argparse.Namespace, batch: dict[str, Any]) -> tuple[Any, Any]:
    """Return noisy features, and targets. This generator makes the noise the same in every run."""
    x = torch.stack([batch[name] for name in arguments.features], dim=1).float()
    noise = torch.randn(x.shape, generator=headrace.transform_rng("torch"))
    return x + arguments.noise * noise, batch[arguments.target]


def train(arguments: argparse.Namespace, stack: ExitStack) -> None:
    rank = dist.get_rank()
    model = DistributedDataParallel(torch.nn.Linear(len(arguments.features), 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # The rank, the world size and rank 0's snapshot all come through torch.distributed.
    stream = headrace.Stream(
        arguments.broker,
        arguments.topic,
        batch_size=arguments.batch_size,
        columns=[*arguments.features, arguments.target],
        shuffle=True,
        format="torch",
        fill_null=0,
        transform=partial(augment, arguments),
    )
    stack.enter_context(stream)
    parts = {"model": model, "optimizer": optimizer, "stream": stream}
    step = 0
    if arguments.checkpoint.exists():
        saved = torch.load(arguments.checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    if arguments.audit:
        arguments.audit.mkdir(exist_ok=True)
        audit = stack.enter_context((arguments.audit / f"{rank}.jsonl").open("w"))

    for epoch in range(stream.epoch, arguments.epochs):
        stream.set_epoch(epoch)
        for x, y in stream:
            if arguments.audit:
                print(json.dumps(y.tolist()), file=audit, flush=True)
            loss = (model(x).squeeze(1) - y).abs().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0 and step % CHECKPOINT_EVERY == 0:
                # The stream's state is the same on every rank, so one of them saves it.
                states = {name: part.state_dict() for name, part in parts.items()}
                save(states | {"step": step}, arguments.checkpoint)
                print(f"epoch {epoch}, step {step}: mean absolute error {loss.item():.2f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with ExitStack() as stack:
        train(parse_arguments(), stack)
    dist.barrier()
    dist.destroy_process_group()
