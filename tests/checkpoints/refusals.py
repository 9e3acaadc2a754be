"""What the tests of broken checkpoints share."""

import pytest
from synthetic import LAYER

import cumoe


def assert_refused(source, kind, *phrases, layer=LAYER, **keywords):
    with pytest.raises(kind) as caught:
        cumoe.load(source, layer, **keywords)
    message = str(caught.value)
    assert "\n" not in message
    assert [phrase for phrase in phrases if phrase not in message] == [], message


def mutated(value, rng):
    """A JSON value with one part, at any depth, replaced or removed."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, True, -1, 0, 3, 2**64, 0.5, float("nan"), "", "F32", [], [[]], {}])
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.2:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value
