"""`tensorwell bench`."""

import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import tensorwell as tw
from tensorwell._cli.flags import reads_files
from tensorwell._cli.opening import (
    Along,
    At,
    Data,
    Fields,
    Json,
    file_dataset,
    is_database,
    member,
    pinned,
    walk,
)
from tensorwell._cli.terminal import aligned, answer, counted, progress, size_text, styled

_SAMPLE_SECONDS = 0.25


class Shuffle(StrEnum):
    exact = "exact"
    block = "block"
    none = "none"


@reads_files
def bench(
    source: Data,
    path: Annotated[
        str | None, typer.Argument(metavar="PATH", help="The workspace or tensor to read.")
    ] = None,
    batch_size: Annotated[
        int, typer.Option("--batch-size", "-b", min=1, help="Rows a batch.")
    ] = 256,
    shuffle: Annotated[Shuffle, typer.Option(help="The order of the rows.")] = Shuffle.exact,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 3,
    warmup: Annotated[float, typer.Option(min=0, help="Seconds to read before that.")] = 1,
    workers: Annotated[int | None, typer.Option(min=0, help="By default, the loader's.")] = None,
    executor: Annotated[str, typer.Option(metavar="NAME", help="thread or process.")] = "thread",
    memory: Annotated[str, typer.Option(metavar="SIZE", help="The loader's budget.")] = "1GB",
    fields: Fields = None,
    along: Along = None,
    at: At = None,
    as_json: Json = False,
    *,
    reader: dict[str, Any],
) -> None:
    """Measure a loader: rows and bytes a second, memory and CPU, after a warm-up."""
    with ExitStack() as stack:
        advance = stack.enter_context(progress("Measuring"))
        if is_database(source, reader):
            found = member(stack.enter_context(pinned(source, at)), path)
            dataset = tw.dataset(_with_rows(found, path), fields or None, along=along)
        else:
            dataset = file_dataset(source, path, at, fields, along, reader)
        if not len(dataset):
            raise tw.SchemaError(f"{source!r} has no rows to read; import some first.")
        order = tw.BlockShuffle() if shuffle == Shuffle.block else shuffle == Shuffle.exact
        loader = tw.Loader(
            dataset,
            batch_size,
            shuffle=order,
            world_size=1,
            workers=workers,
            executor=executor,
            memory=memory,
        )
        batches, total = stack.enter_context(loader).repeat(), warmup + seconds
        _measure(loader, batches, warmup, lambda done: advance(done, total))
        data = _measure(loader, batches, seconds, lambda done: advance(warmup + done, total))
    figures = {
        "rows a second": f"{data['rows_per_second']:,.0f}",
        "bytes a second": size_text(data["bytes_per_second"]),
        "memory": size_text(data["memory_bytes"]),
        "CPU": f"{data['cpu_percent']:.0f}% of one core",
    }
    title = (
        f"{counted(len(dataset), 'row')} of {counted(len(dataset.schema), 'field')}, in batches of "
        f"{batch_size:,}, shuffle {shuffle}: {data['rows'] / len(dataset):,.2f} epochs in "
        f"{data['seconds']:.1f} s"
    )
    rows = [[styled(name), styled(figure, "bold")] for name, figure in figures.items()]
    answer(as_json, data, styled(title, "cyan"), *aligned(rows))


def _with_rows(found: Any, path: str | None) -> Any:
    """`found`, unless all its tensors lie in workspaces inside it."""
    if isinstance(found, tw.Tensor) or found.tensors:
        return found
    places = walk(found, f"{path}/" if path else "")
    filled = {prefix[:-1]: workspace for prefix, workspace in places if workspace.tensors}
    if len(filled) > 1:
        listed = " or ".join(map(repr, list(filled)[:5]))
        raise tw.SchemaError(f"Several workspaces hold tensors; give a PATH such as {listed}.")
    return next(iter(filled.values()), found)


def _measure(
    loader: "tw.Loader", batches: Iterator[Any], seconds: float, advance: Callable[[float], None]
) -> dict[str, float]:
    """Take at least one batch, and more until `seconds` have passed."""
    before, used, start = loader.stats(), usage(), time.perf_counter()
    peak, sampled, elapsed = used.memory_bytes, 0.0, 0.0
    for _ in batches:
        if (elapsed := time.perf_counter() - start) >= seconds:
            break
        if elapsed - sampled >= _SAMPLE_SECONDS:
            peak, sampled = max(peak, usage().memory_bytes), elapsed
            advance(elapsed)
    after, now = loader.stats(), usage()
    rows = after["rows"] - before["rows"]
    return {
        "rows": rows,
        "seconds": elapsed,
        "rows_per_second": rows / elapsed,
        "bytes_per_second": (after["bytes"] - before["bytes"]) / elapsed,
        "memory_bytes": max(peak, now.memory_bytes),
        "cpu_percent": 100 * (now.cpu_seconds - used.cpu_seconds) / elapsed,
    }


class Usage(NamedTuple):
    cpu_seconds: float
    #: Resident bytes, without mapped files, which the system can take back.
    memory_bytes: int


def usage() -> Usage:
    """Without /proc, workers are not counted, and memory is the peak, mapped files included."""
    if not os.path.exists("/proc/self/statm"):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return Usage(time.process_time(), peak if sys.platform == "darwin" else peak * 1024)
    ticks = pages = 0
    for process in _family(Path("/proc/self")):
        # A worker may end while it is being looked at.
        with suppress(OSError):
            times = (process / "stat").read_text().rpartition(")")[2].split()[11:15]
            _, resident, mapped = map(int, (process / "statm").read_text().split()[:3])
            ticks, pages = ticks + sum(map(int, times)), pages + resident - mapped
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * resource.getpagesize())


def _family(process: Path) -> Iterator[Path]:
    yield process
    with suppress(OSError):
        for listing in process.glob("task/*/children"):
            for child in listing.read_text().split():
                yield from _family(Path("/proc", child))
