"""`jaxcube-cases.json`: the rows that a folder of cases should hold, so that none goes missing."""

import json
from collections.abc import Collection
from pathlib import Path

from jaxcube.core.files import inside, replacing

INDEX = "jaxcube-cases.json"
_FORMAT = {"format": "jaxcube-cases", "format_version": 1}

type Entries = dict[str, str | None]  # for each case's folder, why it was not written, if so


def read_index(folder: Path) -> dict[str, Entries]:
    """The entries of each list that was written to `folder`, by its path from there."""
    path = folder / INDEX
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_text(encoding="utf-8-sig"))
        if record | _FORMAT != record:
            raise ValueError("it has another format or version")
        return {
            source: {inside(name): problem and str(problem) for name, problem in entries.items()}
            for source, entries in record["lists"].items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is not an index of `jaxcube golden --cases`: {error}") from None


def write_index(
    folder: Path, source: str, entries: Entries, renewed: Collection[str] | None
) -> None:
    """Put `entries` in place of the `renewed` entries of the list `source`, or with None of all."""
    lists = {
        other: {name: problem for name, problem in theirs.items() if name not in entries}
        for other, theirs in read_index(folder).items()
    }
    earlier = {} if renewed is None else lists.get(source, {})
    lists[source] = {
        name: earlier[name] for name in earlier if name not in (renewed or ())
    } | entries
    with replacing(folder / INDEX) as draft:
        draft.write_text(json.dumps(_FORMAT | {"lists": lists}, indent=2) + "\n", encoding="utf-8")
