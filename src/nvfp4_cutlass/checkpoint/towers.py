"""Recognizes by name the parts of a multimodal model that encode images, video or sound."""

import re

_TOWER = re.compile(
    r"(?:^|\.)((?:\w*_)?(?:vision|visual|vit|image|video|audio|speech|projector)(?:_\w*)?)(?=\.|$)"
)


def tower_of(name: str) -> str | None:
    """Returns the first component of a module's name that speaks of another modality than text."""
    match = _TOWER.search(name)
    return match[1] if match else None
