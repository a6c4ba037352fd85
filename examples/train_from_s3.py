"""Two ranks train from S3 while another process appends, and take in the new rows each epoch.

Usage, with the AWS_* variables set:
    python examples/train_from_s3.py create s3://bucket/points
    python examples/train_from_s3.py append s3://bucket/points &
    torchrun --nproc-per-node 2 examples/train_from_s3.py train s3://bucket/points
"""

import sys
import time

import numpy as np

import tensorwell as tw

WEIGHTS = np.array([2.0, -1.0, 0.5], dtype=np.float32)
EPOCHS = 4


def points(count, seed):
    x = np.random.default_rng(seed).standard_normal((count, 3), dtype=np.float32)
    return {"x": x, "y": x @ WEIGHTS}


def create(url):
    tw.open(url, mode="a").ingest(points(2000, seed=0), key="first rows")


def append(url):
    """Stands for a collector. The keys make it safe to kill and to start again."""
    db = tw.open(url, mode="a")
    for part in range(1, 1000):
        if db.attrs.get("trained"):
            break
        db.append("rows", points(10, seed=part), key=part)
        time.sleep(0.1)


def train(url):
    import torch
    import torch.distributed as dist

    import tensorwell.torch

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    # The ranks may open different versions. The loader makes them agree on one.
    dataset = tw.dataset(tw.open(url))
    loader = tensorwell.torch.Loader(dataset, 50, shuffle=tw.BlockShuffle(), last="pad")
    for epoch in range(EPOCHS):
        seen = torch.zeros((), dtype=torch.int64)
        for batch in loader:
            errors = (model(batch["x"])[:, 0] - batch["y"]) * batch["mask"]
            optimizer.zero_grad()
            errors.square().mean().backward()
            optimizer.step()
            seen += batch["mask"].sum()
        dist.all_reduce(seen)
        sys.stdout.write(
            f"rank {dist.get_rank()}, epoch {epoch}: {seen} rows of version {loader.version}\n"
        )
        loader.refresh()
    if dist.get_rank() == 0:
        weights = model.module.weight[0].tolist()
        tw.open(url, mode="a").attrs.update(trained=True, weights=weights)
    dist.destroy_process_group()


if __name__ == "__main__":
    roles = {"create": create, "append": append, "train": train}
    if len(sys.argv) != 3 or sys.argv[1] not in roles:
        sys.exit(__doc__)
    roles[sys.argv[1]](sys.argv[2])
