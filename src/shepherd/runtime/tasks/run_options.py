"""The options of a task that concern its whole run: the image, and the tags."""

import json
import math
import os
import re
from collections.abc import Mapping

from shepherd.errors import ShepherdError
from shepherd.trace.effects import Start

Tag = str | int | float | bool
MAX_TAGS, MAX_TAG = 100, 1000


def image_source(image: object) -> str:
    """`docker://NAME`, or else a path that holds in any working directory."""
    text = os.fspath(image) if isinstance(image, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ShepherdError(f"{image!r:.60} is not an image.", "Give a path, or docker://NAME.")
    found = re.fullmatch(r"docker://?(.*)", text, re.DOTALL)  # `Path` takes one of the two slashes out.
    return f"docker://{found[1].strip()}" if found else os.path.realpath(text)


def require_image(start: Start, task: str, image: object) -> None:
    """A task that joins a run, or begins from its files, cannot have another system."""
    if image is not None and image != (start.image or {}).get("source"):
        cause = f"The task {task} asks for the image {image}, and the run that it would work in has another system."
        raise ShepherdError(cause, "An image is chosen when the user starts a run. Give it to the outermost task.")


def checked_tags(tags: object) -> dict[str, Tag]:
    hint = f'Give up to {MAX_TAGS} words, each with a number, a bool or a short text, as in {{"sweep": "a", "seed": 1}}.'
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise ShepherdError(f"{tags!r:.60} is not a set of tags.", hint)
    for key, value in tags.items():
        is_text = isinstance(value, str) and len(value) <= MAX_TAG
        is_number = math.isfinite(value) if isinstance(value, float) else isinstance(value, int) and abs(value) < 1 << 64
        if not (isinstance(key, str) and re.fullmatch(r"[^\s=]{1,100}", key) and (is_text or is_number)):
            raise ShepherdError(f"The tag {key!r:.60} has no valid name or value.", hint)
    return dict(json.loads(json.dumps(dict(tags))))  # An enum's member becomes its value, as it will in the store.
