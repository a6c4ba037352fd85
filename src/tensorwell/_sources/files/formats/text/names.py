"""The names of fields, from a header's cells or a record's keys."""

import re
from collections import Counter
from collections.abc import Sequence


def column_names(header: Sequence[str]) -> list[str]:
    """Distinct names that tensors can have."""
    cleaned = [re.sub(r"[\s\x00-\x1f\x7f-\x9f\ufeff]+", " ", cell).strip() for cell in header]
    names = [
        name.replace("/", "_") if name.strip(".") else f"column_{number}"
        for number, name in enumerate(cleaned, 1)
    ]
    taken, repeats = set(names), Counter[str]()
    for index, name in enumerate(names):
        repeats[name] += 1
        if repeats[name] > 1:
            while f"{name}_{repeats[name]}" in taken:
                repeats[name] += 1
            names[index] = f"{name}_{repeats[name]}"
            taken.add(names[index])
    return names
