"""Which versions of TransformerLens we run on, and which model classes each of them has."""

from __future__ import annotations

from importlib.metadata import version


def has_bridge() -> bool:
    return _installed() >= (3, 0)


def has_hooked_transformer() -> bool:
    return _installed() < (4, 0)


def check_version() -> None:
    if _installed() != (2, 18) and _installed() < (3, 9):
        raise ValueError(
            "lens_probes needs TransformerLens 2.18, or 3.9 or later, and "
            f"{version('transformer-lens')} is installed. 3.9 has both model classes: "
            "pip install 'transformer-lens==3.9.*'."
        )


def _installed() -> tuple[int, ...]:
    return tuple(int(number) for number in version("transformer-lens").split(".")[:2])
