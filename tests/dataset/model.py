"""Random recipes, each beside the list of rows that it should give."""

from itertools import groupby

from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.rows import every_kind, plain


def naive_windows(rows, span, *, time=None, max_gap=None, by=None, stride=1):
    def group_of(row):
        return row[by] if by else 0

    ordered = sorted(rows, key=lambda row: (group_of(row), row[time] if time else 0))
    runs = []
    for _, group in groupby(ordered, group_of):
        runs.append([])
        for row in group:
            if max_gap is not None and runs[-1] and row[time] - runs[-1][-1][time] > max_gap:
                runs.append([])
            runs[-1].append(row)
    return [run[i : i + span] for run in runs for i in range(0, len(run) - span + 1, stride)]


def naive_pack(documents, length):
    cells = [(value, number) for number, values in enumerate(documents) for value in values or []]
    packed = []
    for start in range(0, len(cells) - length + 1, length):
        pieces = [list(p) for _, p in groupby(cells[start : start + length], lambda cell: cell[1])]
        packed.append(
            {
                "tokens": [value for piece in pieces for value, _ in piece],
                "segment_ids": [n + 1 for n, piece in enumerate(pieces) for _ in piece],
                "positions": [i for piece in pieces for i in range(len(piece))],
            }
        )
    return packed


def _step(draw, ds, rows):
    kinds = ["take", "slice", "sort", "filter", "map", "map_rows", "concat", "fill", "split"]
    kind = draw(st.sampled_from(kinds))
    k = draw(st.integers(2, 5))
    if kind == "take":
        picks = draw(st.lists(st.integers(-len(rows), len(rows) - 1), max_size=30)) if rows else []
        return ds.take(picks), [rows[pick] for pick in picks]
    if kind == "slice":
        cut = draw(st.slices(len(rows)))
        return ds.take(cut), rows[cut]
    if kind == "sort":
        return ds.sort("key"), sorted(rows, key=lambda row: row["key"])
    if kind == "filter":
        return ds.filter(lambda b: b["x"] % k > 0, fields="x"), [r for r in rows if r["x"] % k]
    if kind in ("map", "map_rows"):

        def scaled(given):
            return {**given, "x": given["x"] * k + 1}

        return getattr(ds, kind)(scaled), list(map(scaled, rows))
    if kind == "concat":
        return tw.concat([ds, ds.take(slice(k))]), rows + rows[:k]
    if kind == "fill":
        filled = [{**r, "maybe": -k if r["maybe"] is None else r["maybe"]} for r in rows]
        return ds.fill_nulls({"maybe": -k}), filled
    part = ds.split([0.7, 0.3], seed=k)[0]
    chosen = set(part.with_index("chosen")[:]["chosen"].tolist())
    return part, [row for row in rows if row["origin"] in chosen]


def _ending(draw, ds, rows):
    kind = draw(st.sampled_from(["none", "none", "windows", "offsets", "pack"]))
    span = draw(st.integers(1, 4))
    if kind == "none":
        return ds.with_index(), [{**row, "index": row["origin"]} for row in rows]
    if kind == "pack":
        return ds.pack("tokens", span), naive_pack([row["tokens"] for row in rows], span)
    time = draw(st.sampled_from([None, "x"]))
    options = {
        "time": time,
        "max_gap": time and draw(st.none() | st.integers(0, 12)),
        "by": draw(st.sampled_from([None, "key"])),
        "stride": draw(st.integers(1, 3)),
    }
    found = naive_windows(rows, span, **options)
    if kind == "windows":
        names = ["x", "key", "grid", "text", "maybe", "counts", "tokens"]
        expected = [{name: [row[name] for row in window] for name in names} for window in found]
        for window in expected:
            sizes = list(map(len, window["tokens"]))
            window["tokens"] = [row + [0] * (max(sizes) - len(row)) for row in window["tokens"]]
            window["tokens_shapes"] = [[size] for size in sizes]
        return ds.keep(*names).windows(span, **options), expected
    spec = {1 - span: ["tokens", "x"], 0: ["counts", "maybe", "x"]}
    expected = [{o: {n: w[o - 1][n] for n in names} for o, names in spec.items()} for w in found]
    return ds.windows(spec, **options), expected


@st.composite
def recipes(draw):
    count = draw(st.integers(0, 40))
    columns = every_kind(count)
    columns |= {"origin": columns["x"], "key": columns["x"] * 7 % 3}
    lists = {name: plain(column) for name, column in columns.items()}
    if not count:
        columns["text"] = columns["text"].astype(str)
    ds = tw.dataset(columns)
    rows = [{name: values[i] for name, values in lists.items()} for i in range(count)]
    for _ in range(draw(st.integers(0, 4))):
        ds, rows = _step(draw, ds, rows)
    return _ending(draw, ds, rows)
