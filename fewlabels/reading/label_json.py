"""Labels in JSON as the rows of a table: Label Studio's exports, pandas' records, JSON lines, or name: label."""

import json
from pathlib import Path
from typing import Any

from fewlabels.messages import BadInput

ENDINGS = (".json", ".jsonl")


def cell(value: Any) -> str:
    if isinstance(value, list) and len(value) <= 1:
        return cell(value[0]) if value else ""
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def records_in(item: dict[str, Any]) -> list[dict[str, Any]]:
    """A task of Label Studio's gives a record for each choice that was made, so that a disagreement comes to light."""
    if "annotations" not in item or not isinstance(item.get("data"), dict):
        return [item]
    results = [result for made in item["annotations"] if not made.get("was_cancelled") for result in made["result"]]
    choices = [choice for result in results for choice in result["value"].get("choices", [])]
    return [item["data"] | {"label": choice} for choice in choices or [""]]


def json_rows(path: Path) -> list[list[str]]:
    """With a header."""
    try:
        content = path.read_bytes()
        is_lines = path.suffix.lower() == ".jsonl"
        items = [json.loads(line) for line in content.splitlines() if line.strip()] if is_lines else json.loads(content)
        if isinstance(items, dict) and all(isinstance(column, dict) for column in items.values()):  # pandas' default
            keys = dict.fromkeys(key for column in items.values() for key in column)
            items = [{heading: column.get(key) for heading, column in items.items()} for key in keys]
        elif isinstance(items, dict):
            items = [{"image": name, "label": label} for name, label in items.items()]
        records = [record for item in items for record in records_in(item)]
        header = list(dict.fromkeys(heading for record in records for heading in record))
        return [header, *([cell(record.get(heading)) for heading in header] for record in records)]
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    except (TypeError, KeyError, AttributeError):
        raise BadInput(f'{path} must be a list like [{{"image": "cats/1.jpg", "label": "cat"}}]') from None
