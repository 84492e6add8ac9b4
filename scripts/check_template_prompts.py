"""Reads the prompts of ComfyUI's text-to-image templates after a count: `python scripts/check_template_prompts.py`.

It prints every prompt that gains another target or is rejected. The argument 0 or 1 selects a half, split by hash.
"""

import json
import re
import sys
import zlib
from collections.abc import Iterator
from importlib.resources import files

from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt

PREFIX_TARGETS = {"Five ducks stand in the foreground. ": "5 ducks", "7 apples on a table. ": "7 apples"}
# Matches the type or title of a node whose text does not describe the image.
NON_PROMPT_PATTERN = re.compile(
    r"Note|Math|Sigmas|String(Concat|Replace|Format)|JsonExtract|(?i:negative|system|task|template|rules)|\b\d - "
)
MIN_PROMPT_WORDS = 4


def load_workflow_prompts(workflow: dict) -> Iterator[str]:
    for graph in [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]:
        for node in graph["nodes"]:
            texts = [value for value in node.get("widgets_values") or [] if isinstance(value, str)]
            texts = [text for text in texts if len(text.split()) >= MIN_PROMPT_WORDS]
            if texts and not NON_PROMPT_PATTERN.search(f"{node['type']} {node.get('title')}"):
                yield max(texts, key=len)


def load_prompts() -> list[str]:
    directory = files("comfyui_workflow_templates_json") / "templates"
    categories = json.loads((directory / "index.json").read_bytes())
    entries = [entry for category in categories for entry in category["templates"]]
    paths = [directory / f"{entry['name']}.json" for entry in entries if "Text to Image" in entry.get("tags", [])]
    workflows = [json.loads(path.read_bytes()) for path in paths if path.is_file()]
    return list(dict.fromkeys(text for workflow in workflows for text in load_workflow_prompts(workflow)))


def main() -> None:
    halves = [int(argument) for argument in sys.argv[1:]] or [0, 1]
    texts = [text for text in load_prompts() if zlib.crc32(text.encode()) % 2 in halves]
    for prefix, expected in PREFIX_TARGETS.items():
        exact_count = 0
        for text in texts:
            try:
                result = str(parse_prompt(prefix + text))
            except InvalidInputError as error:
                result = f"rejected: {error}"
            if result == expected:
                exact_count += 1
            else:
                print(f"  {text[:40]!r}: {result}")
        print(f"{exact_count} of {len(texts)} prompts give only {expected}.")


if __name__ == "__main__":
    main()
